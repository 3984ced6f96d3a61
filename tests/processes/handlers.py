"""Handlers for child processes. This module imports little, as every child must import it."""

import asyncio
import ctypes
import logging
import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import conveyor_pg
from conveyor_pg import Job, Middleware, PauseGroup, PauseJobName, Snooze, Unrecoverable

if folder := os.environ.get("START_GATE"):
    with Path(folder, "starts").open("a") as starts:
        starts.write(".")
    while Path(folder, "slow").exists():
        time.sleep(0.01)
    if Path(folder, "broken").exists():
        raise ImportError("half deployed")

store = conveyor_pg.Store()
kept = []


def make(kind, *args, **options):
    """A child imports the module that made its worker."""
    return getattr(conveyor_pg, kind)(*args, **options)


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.01)


def pid(job):
    return os.getpid()


def neighbour(job):
    job.update_progress([os.getpid()])
    wait_for_file(job.data)


def stuck_in_c(job):
    """It holds the GIL for ever, beside a process of its own."""
    job.update_progress([os.getpid(), subprocess.Popen(["sleep", "600"]).pid])
    libc = ctypes.PyDLL(None)
    mutex = ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def deaf(job):
    job.update_progress([os.getpid()])
    time.sleep(600)


def polite(job):
    job.update_progress([os.getpid()])
    while not job.should_stop:
        time.sleep(0.01)


async def waits_for_a_process(job):
    process = await asyncio.create_subprocess_exec("sleep", "600")
    job.update_progress([os.getpid(), process.pid])
    try:
        await process.wait()
    finally:
        job.log(job.stop_reason)


def segfault(job):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def exits(job):
    os._exit(3)


def hog(job):
    for _ in range(40):
        leak(job)
    time.sleep(600)


def leak(job):
    kept.append(b"x" * 10 * 2**20)
    return os.getpid()


class Awkward(Exception):
    def __init__(self, code, *, lock):
        super().__init__(f"code {code}")
        self.code, self.lock = code, lock


def raises(job):
    class Local(KeyError):
        pass

    raise {
        "plain": ValueError("bad \ud800 value"),
        "awkward": Awkward(7, lock=threading.Lock()),
        "local": Local("key"),
        "exit": SystemExit(2),
        "final": Unrecoverable("no"),
        "snooze": Snooze("1h"),
        "name": PauseJobName("1h", Awkward(1, lock=threading.Lock())),
        "group": PauseGroup("1h"),
    }[job.data]


def by_code(job, error):
    return error.code * 3600 if isinstance(error, Awkward) else None


@dataclass
class Point:
    x: int


def chatty(job: Job[Point]):
    print("\0" * 10, sys.stdin.read())
    job.log("a line")
    job.update_progress({"done": 1})
    logging.getLogger("app").info("at %s", job.data, extra={"lock": threading.Lock()})
    if (fork := os.fork()) == 0:
        job.log("from a fork")
        return None
    os.waitpid(fork, 0)
    added = conveyor_pg.Queue("other", store=store).add("next")
    return [job.data.x, dict(job.meta), job.group, tag.seen, added.id]


async def on_loop(job):
    """Leaves a task behind, which goes on while the child is idle."""

    async def later():
        while not Path(job.data, "go").exists():
            await asyncio.sleep(0.01)
        Path(job.data, "went").touch()

    kept.append(asyncio.create_task(later()))
    return [os.getpid(), kept[0].get_loop() is asyncio.get_running_loop()]


def echo(job):
    return job.data


def gather(job):
    return [[len(child.data), len(child.result)] for child in job.children]


def halves(jobs: list[Job[int]]):
    jobs.reverse()
    return [ValueError("odd") if job.data % 2 else job.data // 2 for job in jobs]


class Tag(Middleware):
    def __init__(self):
        self.lock, self.seen = threading.Lock(), None

    @contextmanager
    def around_handler(self, job):
        self.seen = job.name
        yield


tag = Tag()
BY_NAME = {
    each.__name__: each
    for each in (pid, neighbour, stuck_in_c, deaf, polite, waits_for_a_process, segfault, exits,
                 hog, leak, raises, chatty, on_loop, echo, gather)
}  # fmt: skip
