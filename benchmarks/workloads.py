"""One measurement of one contestant, in a process of its own. Prints the figures as JSON.

python -m benchmarks.workloads CONTESTANT URL WORKLOAD ARGUMENTS_AS_JSON
"""

import asyncio
import importlib
import itertools
import json
import os
import statistics
import sys
import tempfile
from time import monotonic, perf_counter

import psycopg
import uvloop

from benchmarks import marks

SECONDS = 2
BATCH = 5000


def payloads(count):
    return [{"n": n, "text": "x" * 80} for n in range(count)]


async def settings(queue, concurrency):
    return queue.settings(concurrency)


async def drain(queue, concurrency, jobs, setting, groups=0):
    """Jobs a second, from the first handler call until the backlog or the time runs out.

    With `groups`, the jobs are spread over that many, and are ordered within each.
    """
    added, ends = 0, perf_counter() + SECONDS
    while added < jobs and perf_counter() < ends:  # every queue adds faster than it drains
        if groups:
            await queue.add_ordered(payloads(BATCH), [f"g{n % groups}" for n in range(BATCH)])
        else:
            await queue.add_bulk(payloads(BATCH))
        added += BATCH
    with psycopg.connect(queue.url, autocommit=True) as connection:
        connection.execute("analyze")
    calls = []
    await queue.start(lambda: calls.append(perf_counter()), concurrency, **setting)
    while not calls or (len(calls) < added and perf_counter() < calls[0] + SECONDS):
        await asyncio.sleep(0.05)
    count = len(calls)
    return {"jobs/s": (count - 1) / (calls[count - 1] - calls[0])}


async def process_settings(queue):
    return queue.process_settings()


async def drain_in_processes(queue, setting):
    """As `drain`, with handlers in child processes."""
    added, ends = 0, perf_counter() + 2 * SECONDS
    while added < 100_000 and perf_counter() < ends:
        await queue.add_bulk(payloads(BATCH))
        added += BATCH
    with psycopg.connect(queue.url, autocommit=True) as connection:
        connection.execute("analyze")
    with tempfile.NamedTemporaryFile("r") as file:
        os.environ[marks.VARIABLE], times = file.name, []
        await queue.start_processes(**setting)
        while not times or (len(times) < added / marks.EVERY and monotonic() < times[0] + SECONDS):
            await asyncio.sleep(0.1)
            times += map(float, file.readlines())
        rate = marks.EVERY * (len(times) - 1) / (max(times) - min(times))
    return {"jobs/s": rate}


async def take_steps(queue, setting, jobs=100, steps=10):
    """Each round starts its jobs at once, and lasts until the last of them is on record as done."""
    run_jobs = await queue.start_steps(jobs, steps, **setting)
    await run_jobs()
    began, rounds = perf_counter(), 0
    while rounds < 2 or perf_counter() < began + SECONDS:
        assert await run_jobs() == [sum(range(steps))] * jobs
        rounds += 1
    return {"steps/s": rounds * jobs * steps / (perf_counter() - began)}


async def _rate(add, each):
    await add()
    began = perf_counter()
    for count in itertools.count(1):
        await add()
        if (elapsed := perf_counter() - began) > SECONDS / 2:
            return {"jobs/s": count * each / elapsed}
    return None


async def add_bulk(queue):
    batch = payloads(BATCH)
    return await _rate(lambda: queue.add_bulk(batch), BATCH)


async def add_async(queue):
    [data] = payloads(1)
    return await _rate(lambda: queue.add(data), 1)


async def add_sync(queue):
    [data], add = payloads(1), queue.sync_adder()

    async def blocking():
        add(data)

    return await _rate(blocking, 1)


async def latency(queue, event, setting):
    """From just before the call to the handler's first line, with a worker that has gone idle."""
    [data], delays, started = payloads(1), [], asyncio.Queue()
    await queue.start(lambda: started.put_nowait(perf_counter()), 10, **setting)
    await asyncio.sleep(0.5)
    ends = perf_counter() + 2.5 * SECONDS
    while len(delays) < 5 or (len(delays) < 152 and perf_counter() < ends):
        if event == "resume":
            await queue.pause()
            await queue.add(data)
        await asyncio.sleep(0.025)
        began = perf_counter()
        await (queue.resume() if event == "resume" else queue.add(data))
        delays.append(await started.get() - began)
    warm = [1000 * delay for delay in delays[2:]]
    return {
        "median ms": statistics.median(warm),
        "p99 ms": statistics.quantiles(warm, n=100, method="inclusive")[98],
    }


async def main(contestant, url, workload, arguments):
    queue = importlib.import_module(f"benchmarks.contestants.{contestant}").Adapter(url)
    await queue.install()
    try:
        figures = await asyncio.wait_for(globals()[workload](queue, **json.loads(arguments)), 300)
    except NotImplementedError:
        figures = None
    finally:
        for program in reversed(queue.started):
            program.terminate()
            program.wait()
    print(json.dumps(figures), flush=True)
    os._exit(0)  # shutting down is not what is measured, and the database is thrown away


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
