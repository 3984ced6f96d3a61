"""One adapter for each queue, through its public API. Each runs in its own environment."""

import asyncio
import os
import subprocess
import sys
import tempfile
from functools import partial
from urllib.parse import urlsplit

import psycopg

from benchmarks import marks

POOL_SIZES = (10, 3, 30)


class Contestant:
    batch = 5000  # This is smaller where a bulk add is a loop, which gains nothing from more.

    def __init__(self, url, pool_size=10, distant=False):
        self.pool_size, self.distant = pool_size, distant
        self.url = self.reach(url)

    def run(self, *command, **options):
        """Starts a program. The runner ends it after the measurement."""
        return subprocess.Popen(command, **{"stdout": subprocess.DEVNULL} | options)

    def reach(self, url):
        """In the race with a distant server, this puts a proxy in front of it."""
        if not self.distant:
            return url
        port, pipes = urlsplit(url).port, dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        command = [sys.executable, "-m", "benchmarks.distance", str(port)]
        self.proxy = self.run(*command, **pipes, text=True)
        return url.replace(f"0.1:{port}", f"0.1:{int(self.proxy.stdout.readline())}")

    def pinger(self):
        """A function that makes one round trip to the server."""
        return partial(psycopg.connect(self.url, autocommit=True).pgconn.exec_, b"")

    def follow_marks(self, handler):
        """Calls `handler(time)` for each call that a worker started after this has noted."""
        file = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        os.environ[marks.VARIABLE] = file.name
        os.environ[marks.MODE] = "busy" if self.distant else "each"

        async def follow():
            rest = ""
            with file:
                while True:
                    await asyncio.sleep(0.01)
                    *lines, rest = (rest + file.read()).split("\n")
                    for line in lines:
                        handler(float(line))

        self.follower = asyncio.create_task(follow())

    @staticmethod
    def settings(concurrency, distant):
        """The tunings worth trying under this cap on concurrent jobs, the likeliest first."""
        return [{}]

    @staticmethod
    def pool_settings():
        """The tunings worth trying when many callers add at once."""
        return [{"pool_size": size} for size in POOL_SIZES]

    async def install(self):
        raise NotImplementedError

    async def add(self, data):
        raise NotImplementedError

    async def pooled_adder(self):
        """An `add` that many tasks may call at once, over `pool_size` connections."""
        return self.add

    async def add_now(self, data):
        """Adds a job in the way that gets it started soonest."""
        await self.add(data)

    async def add_bulk(self, payloads):
        raise NotImplementedError

    async def add_ordered(self, payloads, groups):
        """Adds jobs that must run one at a time, in order, within each one's group."""
        raise NotImplementedError

    async def start(self, handler, concurrency, **setting):
        """Starts one worker, whose `async def` handler calls `handler()`.

        If that returns a number, the handler then sleeps for as many seconds.
        """
        raise NotImplementedError

    @staticmethod
    def process_settings():
        """The tunings worth trying for `start_processes`."""
        return []

    async def start_processes(self, processes, **setting):
        """Starts one worker, whose child processes call `marks.mark` with each payload."""
        raise NotImplementedError

    async def start_steps(self, jobs, steps, **setting):
        """Returns an async function that runs this many jobs at once, and returns their results.

        Each job sums its steps, and each step returns its own number.
        """
        raise NotImplementedError

    def sync_adder(self):
        """A blocking `add`, which many threads may call at once."""
        raise NotImplementedError

    async def pause(self):
        raise NotImplementedError

    async def resume(self):
        raise NotImplementedError
