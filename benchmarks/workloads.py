"""One measurement of one contestant, in a process of its own. Prints the figures as JSON.

python -m benchmarks.workloads CONTESTANT URL WORKLOAD ARGUMENTS_AS_JSON

If the arguments have no "setting", it prints the settings to try instead.
"""

import asyncio
import importlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic, perf_counter

import psycopg
import uvloop

from benchmarks import marks

SECONDS = float(os.environ.get("BENCHMARK_SECONDS", "2"))
ROUND_TRIP = 0.002
CALLERS = 100
REPORTING_LAG = 0.2  # A worker in another process reports its calls within this long.


def payloads(count):
    return [{"n": n, "text": "x" * 80} for n in range(count)]


def settings(queue, workload, concurrency=10, distant=False, **_):
    """The tunings worth trying in a workload."""
    if workload == "drain_in_processes":
        return queue.process_settings()
    if workload.startswith("add_from"):
        return queue.pool_settings()
    return [{}] if workload.startswith("add") else queue.settings(concurrency, distant)


def _round_trip(ping):
    times = []
    for _ in range(25):
        began = perf_counter()
        ping()
        times.append(perf_counter() - began)
    return statistics.median(times)


def _move_away(queue):
    """Corrects the proxy's delay for what it and the timers add, and returns the round trip."""
    ping = queue.pinger()
    print(ROUND_TRIP, file=queue.proxy.stdin, flush=True)
    excess = min(_round_trip(ping) - ROUND_TRIP, ROUND_TRIP / 4)
    print(ROUND_TRIP - excess, file=queue.proxy.stdin, flush=True)
    return {"round trip ms": 1000 * _round_trip(ping)}


async def drain(queue, concurrency, jobs, setting, groups=0):
    """Jobs a second, from the first handler call until the backlog or the time runs out.

    With `groups`, the jobs are spread over that many, and are ordered within each.
    """
    added, ends = 0, perf_counter() + SECONDS
    while added < jobs and perf_counter() < ends:  # every queue adds about as fast as it drains
        batch = payloads(min(queue.batch, jobs - added))
        if groups:
            await queue.add_ordered(batch, [f"g{n % groups}" for n in range(len(batch))])
        else:
            await queue.add_bulk(batch)
        added += len(batch)
    with psycopg.connect(queue.url, autocommit=True) as connection:
        connection.execute("analyze")
    calls, figures = [], _move_away(queue) if queue.distant else {}

    def note(at=None):
        calls.append(at or monotonic())

    def note_and_wait(at=None):
        note(at)
        return marks.busy_seconds()

    await queue.start(note_and_wait if queue.distant else note, concurrency, **setting)
    while not calls or (len(calls) < added and monotonic() < calls[0] + SECONDS + REPORTING_LAG):
        await asyncio.sleep(0.05)
    # The period is fixed, so that a worker which starts jobs in bursts is charged for the gaps.
    times = calls[:]
    began, ended = min(times), min(times) + SECONDS
    if len(times) >= added:
        ended = min(ended, max(times))
    if queue.distant:  # The first jobs found every slot free.
        began += (ended - began) / 8
    return {"jobs/s": sum(began < time <= ended for time in times) / (ended - began)} | figures


async def drain_in_processes(queue, setting):
    """As `drain`, with handlers in child processes."""
    added, ends = 0, perf_counter() + 2 * SECONDS
    while added < 100_000 and perf_counter() < ends:
        await queue.add_bulk(payloads(queue.batch))
        added += queue.batch
    with psycopg.connect(queue.url, autocommit=True) as connection:
        connection.execute("analyze")
    with tempfile.NamedTemporaryFile("r") as file:
        os.environ[marks.VARIABLE], times = file.name, []
        await queue.start_processes(**setting)
        while len(times) < 3 or (
            len(times) < added / marks.EVERY and monotonic() < times[0] + SECONDS
        ):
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


async def add_bulk(queue, setting):
    batch = payloads(queue.batch)
    return await _rate(lambda: queue.add_bulk(batch), len(batch))


async def add_async(queue, setting):
    [data] = payloads(1)
    return await _rate(lambda: queue.add(data), 1)


async def add_sync(queue, setting):
    queue.pool_size = 1
    [data], add = payloads(1), queue.sync_adder()

    async def blocking():
        add(data)

    return await _rate(blocking, 1)


async def _rate_of_callers(start_caller):
    """Each caller appends to a list after every add, until told to stop. The first adds warm up."""
    added, stop = [], []
    callers = asyncio.gather(*(start_caller(added, stop) for _ in range(CALLERS)))
    while len(added) < 2 * CALLERS and not callers.done():
        await asyncio.sleep(0.05)
    await asyncio.sleep(SECONDS / 8)
    began, first = perf_counter(), len(added)
    await asyncio.sleep(SECONDS / 2)
    rate = (len(added) - first) / (perf_counter() - began)
    stop.append(True)
    await callers
    return {"jobs/s": rate}


async def add_from_tasks(queue, setting):
    [data], add = payloads(1), await queue.pooled_adder()
    # A peer whose async call runs on a thread gets a thread for each connection.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(queue.pool_size))

    async def call(added, stop):
        while not stop:
            await add(data)
            added.append(None)

    return await _rate_of_callers(call)


async def add_from_threads(queue, setting):
    [data], add, threads = payloads(1), queue.sync_adder(), ThreadPoolExecutor(CALLERS)
    ready = threading.Barrier(CALLERS)  # Starting a thread is slow once the others are busy.

    def call(added, stop):
        ready.wait()
        while not stop:
            add(data)
            added.append(None)

    return await _rate_of_callers(
        partial(asyncio.get_running_loop().run_in_executor, threads, call)
    )


async def latency(queue, event, setting):
    """From just before the call to the handler's first line, with a worker that has gone idle."""
    [data], delays, started = payloads(1), [], asyncio.Queue()
    loop = asyncio.get_running_loop()

    def note(at=None):
        loop.call_soon_threadsafe(started.put_nowait, at or monotonic())

    await queue.start(note, 10, **setting)
    await queue.add_now(data)
    await started.get()
    await asyncio.sleep(0.3)
    ends = perf_counter() + 2.5 * SECONDS
    while len(delays) < 5 or (len(delays) < 152 and perf_counter() < ends):
        if event == "resume":
            await queue.pause()
            await queue.add(data)
        await asyncio.sleep(0.025)
        began = monotonic()
        await (queue.resume() if event == "resume" else queue.add_now(data))
        delays.append(await started.get() - began)
    warm = [1000 * delay for delay in delays[2:]]
    return {
        "median ms": statistics.median(warm),
        "p99 ms": statistics.quantiles(warm, n=100, method="inclusive")[98],
    }


async def main(contestant, url, workload, arguments):
    adapter = importlib.import_module(f"benchmarks.contestants.{contestant}").Adapter
    arguments = json.loads(arguments)
    if "setting" not in arguments:
        print(json.dumps(settings(adapter, workload, **arguments)))
        return
    pool_size = arguments["setting"].pop("pool_size", 10)
    queue = adapter(url, pool_size, arguments.pop("distant", False))
    await queue.install()
    figures = await globals()[workload](queue, **arguments)
    print(json.dumps(figures), flush=True)
    os._exit(0)  # The runner ends whatever this process started, and throws the database away.


if __name__ == "__main__":
    try:
        uvloop.new_event_loop().run_until_complete(main(*sys.argv[1:]))
    except Exception:  # A peer's threads would otherwise keep the process alive.
        traceback.print_exc()
        os._exit(1)
