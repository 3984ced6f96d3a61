"""Celery, on a Redis of its own that keeps nothing on disk. It stores no results.

It acknowledges a job before it runs, which is its default and its quickest way.
"""

import asyncio
import os
import socket
import sys

import redis
from celery import Celery

from benchmarks import marks
from benchmarks.contestants import Contestant

app = Celery(task_ignore_result=True)  # It reads CELERY_BROKER_URL.
job = app.task(marks.handle, name="job")


class Adapter(Contestant):
    batch = 500

    @staticmethod
    def settings(concurrency, distant):
        """Handlers that wait need every slot. For the rest, a few slots are quicker than many."""
        if distant:
            pools = dict.fromkeys(("gevent", "threads", "prefork"), concurrency)
            if concurrency > 32:
                pools["prefork"] = 32  # One consumer cannot feed even these from so far away.
        else:
            pools = {"solo": 1, "prefork": min(concurrency, 8), "gevent": concurrency}
        return [{"kind": kind, "slots": slots, "prefetch": 64} for kind, slots in pools.items()]

    @staticmethod
    def process_settings():
        return [{"processes": n, "prefetch": p} for n in (8, 2, 32) for p in (64, 4)]

    async def install(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server = self.run("redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "")
        self.redis = redis.Redis("127.0.0.1", port)
        while server.poll() is None:
            await asyncio.sleep(0.05)
            try:
                self.redis.ping()
                break
            except redis.ConnectionError:
                continue
        else:
            sys.exit("redis-server has exited")
        os.environ["CELERY_BROKER_URL"] = url = self.reach(f"redis://127.0.0.1:{port}")
        app.conf.broker_pool_limit = self.pool_size
        self.redis = redis.from_url(url)

    def pinger(self):
        return self.redis.ping

    async def add(self, data):
        """It has no async call, so an async program would use a thread."""
        await asyncio.to_thread(job.delay, data)

    async def add_bulk(self, payloads):
        with app.producer_or_acquire() as producer:
            for data in payloads:
                job.apply_async([data], producer=producer)

    def sync_adder(self):
        return job.delay

    async def add_now(self, data):
        job.delay(data)

    async def start(self, handler, concurrency, kind, slots, prefetch):
        self.follow_marks(handler)
        self._work(kind, slots, prefetch)

    async def start_processes(self, processes, prefetch):
        self._work("prefork", processes, prefetch)

    def _work(self, kind, slots, prefetch):
        options = f"--pool {kind} --concurrency {slots} --prefetch-multiplier {prefetch}"
        alone = "--loglevel ERROR --without-gossip --without-mingle --without-heartbeat"
        command = f"-m celery --quiet --app {__name__} worker {options} {alone}"
        os.environ.update(C_FORCE_ROOT="1", PYTHONWARNINGS="ignore")
        self.run(sys.executable, *command.split())
