"""Races this checkout against an earlier commit, finely enough to see a few percent.

python -m benchmarks.paired [COMMIT] [--only WORD]
python -m benchmarks.paired --groups    (measures what groups, and blocked groups, cost instead)

A shared machine's speed drifts by a quarter within a minute. So each version has its own process and
database on one server, and they take turns in short slices. A match's figure is the median ratio of
neighbours. Two processes of the same code can differ by 5% for as long as they live, so there are several
matches, each with new processes, and the versions take turns to be set up first.
"""

import asyncio
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import click
import psycopg
import uvloop

from conveyor_pg import AsyncQueue, AsyncStore, AsyncWorker, NewJob, Queue, Store, migrate
from conveyor_pg.embedded import LocalPostgres

ROOT = Path(__file__).parent.parent
SLICE = 0.15
DATA = {"n": 1, "text": "x" * 80}
FILL = """insert into conveyor.jobs (queue_name, name, data, max_attempts, max_stalls{})
          select 'q', 'job', %s::jsonb, 10, 3{} from generate_series(1, %s) n"""
WORKLOADS = {
    **{f"drain, concurrency {n}": ("drain", n) for n in (1, 10, 100, 1000)},
    **{f"under a limit of {n}": ("limited", n) for n in (10, 100, 1000)},
    "bulk enqueue": ("add", 5000),
    "single enqueue, async": ("add", 1),
    "single enqueue, sync": ("add_sync", 1),
}
# Each is raced against itself without its last argument.
GROUPED = {
    "drain, 1,000 groups": ("drain", 100, 1000),
    "drain, 20,000 groups": ("drain", 100, 20_000),
    "drain, a group for each job": ("drain", 100, 10**9),
    "behind a full group of 1,000,000": ("drain", 100, 1000, "full"),
    "behind 100,000 paused groups": ("drain", 100, 1000, "paused"),
    "behind 100,000 ordered groups in backoff": ("drain", 100, 1000, "backoff"),
    "behind a paused name in 100,000 groups": ("drain", 100, 1000, "name"),
    "add, one producer, one group": ("add_sync", 1, 1),
    "add, 32 producers, one group": ("add_from_processes", 32, 1),
    "bulk add, one group": ("add", 5000, 1),
    "bulk add, 1,000 groups": ("add", 5000, 1000),
    "bulk add, a group for each job": ("add", 5000, 10**9),
}


async def drain(url, concurrency, rounds, groups=0, blocked=None):
    if blocked:
        from benchmarks.groups import block, first_sight  # An earlier commit may not have these.

        await asyncio.to_thread(block, url, blocked)
        await asyncio.to_thread(first_sight, url)
    in_groups = (", group_name", f", 'tenant-' || mod(n, {groups})") if groups else ("", "")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(
            FILL.format(*in_groups),
            [json.dumps(DATA), rounds * min(1000 + 400 * concurrency, 20_000)],
        )
        connection.execute("vacuum analyze")
    calls = []

    async def handle(job):
        calls.append(perf_counter())

    worker = AsyncWorker("q", handle, store=AsyncStore(url), concurrency=concurrency)
    worker.pause()
    await worker.start()

    async def one_slice():
        calls.clear()
        worker.resume()
        await asyncio.sleep(SLICE)
        worker.pause()
        ended, warm = perf_counter(), calls[concurrency - 1]  # after the first fetch
        rate = (len(calls) - concurrency) / (ended - warm)
        await asyncio.sleep(0.03)
        return rate

    return one_slice


async def limited(url, limit, rounds):
    """The worker has 100 slots."""
    one_slice = await drain(url, 100, rounds)
    async with AsyncStore(url) as store:
        await AsyncQueue("q", store=store).set_limit("job", concurrency=limit)
    return one_slice


def _adding(add_some, each):
    async def one_slice():
        began, count = perf_counter(), 0
        while (elapsed := perf_counter() - began) < SLICE:
            await add_some()
            count += each
        return count / elapsed

    return one_slice


def _options(groups):
    """Those of each job in turn."""
    return ({"group": f"tenant-{n % groups}"} if groups else {} for n in itertools.count())


async def add(url, each, rounds, groups=0):
    queue, options = AsyncQueue("q", store=AsyncStore(url)), _options(groups)
    if each == 1:
        return _adding(lambda: queue.add("job", DATA, **next(options)), 1)
    return _adding(
        lambda: queue.add_bulk([NewJob("job", DATA, **next(options)) for _ in range(each)]), each
    )


async def add_sync(url, each, rounds, groups=0):
    queue, options = AsyncQueue("q", store=AsyncStore(url)).sync, _options(groups)

    async def blocking():
        queue.add("job", DATA, **next(options))

    return _adding(blocking, each)


def _produce(url, groups, pipe):
    """For each pair of times that it gets, it says how many jobs it added between them."""
    queue, options = Queue("q", store=Store(url)), _options(groups)
    queue.add("job", DATA, **next(options))
    count = 0
    with suppress(EOFError):
        while True:
            pipe.send(count)
            (begin, end), count = pipe.recv(), 0
            while (now := perf_counter()) < end:
                queue.add("job", DATA, **next(options))
                count += now >= begin


async def add_from_processes(url, producers, rounds, groups=0):
    context = multiprocessing.get_context("spawn")
    pipes, ends = zip(*(context.Pipe() for _ in range(producers)), strict=True)
    for end in ends:
        context.Process(target=_produce, args=(url, groups, end)).start()
    for pipe in pipes:
        pipe.recv()

    async def one_slice():
        begin, seconds = perf_counter() + SLICE, 4 * SLICE  # So many take a while to get going.
        for pipe in pipes:
            pipe.send((begin, begin + seconds))
        return sum(pipe.recv() for pipe in pipes) / seconds

    return one_slice


async def serve(url, rounds, load):
    """Runs one slice for each line that it reads, and prints its rate."""
    migrate(url)
    workload, size, *more = json.loads(load)
    one_slice = await globals()[workload](url, size, int(rounds), *more)
    print("ready", flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(await one_slice(), flush=True)
    os._exit(0)


def race(server, sides, rounds):
    """The rates of each side, slice by slice. A side is a source tree and a workload."""
    runners, rates = [], [[] for _ in sides]
    with psycopg.connect(server.url, autocommit=True) as admin:
        for number, (tree, load) in enumerate(sides):
            admin.execute(f"drop database if exists paired_{number} with (force)")
            admin.execute(f"create database paired_{number}")
            url = f"{server.url.removesuffix('postgres')}paired_{number}"
            runner = subprocess.Popen(
                [sys.executable, __file__, "--serve", url, str(rounds + 1), json.dumps(load)],
                env=os.environ | {"PYTHONPATH": str(tree)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            assert runner.stdout.readline() == "ready\n"
            runners.append(runner)
        admin.execute("checkpoint")
    for turn in range(rounds + 1):
        for number in (0, 1) if turn % 2 else (1, 0):
            print(file=runners[number].stdin, flush=True)
            rates[number].append(float(runners[number].stdout.readline()))
    for runner in runners:
        runner.communicate()
    return [each[1:] for each in rates]  # The first slice warms up.


def compare(server, sides, rounds, matches):
    """The median rate of each side, and the ratio in each match."""
    news, olds, ratios = [], [], []
    for match in range(matches):
        order = -1 if match % 2 else 1
        new, old = race(server, sides[::order], rounds)[::order]
        ratios.append(statistics.median(n / o for n, o in zip(new, old, strict=True)))
        news += new
        olds += old
    return statistics.median(news), statistics.median(olds), ratios


@click.command()
@click.argument("commit", default="d613aa7")
@click.option("--only", default="", help="Run the workloads whose title contains this.")
@click.option("--matches", default=8, show_default=True)
@click.option("--rounds", default=6, show_default=True, help="The slices of each, in a match.")
@click.option("--groups", is_flag=True, help="Measure what groups cost instead.")
def main(commit, only, matches, rounds, groups):
    """Race this checkout against COMMIT, by default the last release."""
    settings = {"shared_buffers": "1GB", "max_wal_size": "8GB", "autovacuum": "off"}
    with tempfile.TemporaryDirectory() as earlier, LocalPostgres(settings=settings) as server:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        names, here = "With | Without" if groups else f"Now | {commit}", ROOT.resolve()
        click.echo(f"| Jobs/s | {names} | Ratio (range) |\n|---|---|---|---|")
        for title, load in (GROUPED if groups else WORKLOADS).items():
            if only in title:
                sides = [(here, load), (here, load[:-1]) if groups else (earlier, load)]
                new, old, ratios = compare(server, sides, rounds, matches)
                ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                click.echo(f"| {title} | {new:,.0f} | {old:,.0f} | {ratio} |")


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[2:])) if sys.argv[1:2] == ["--serve"] else main()
