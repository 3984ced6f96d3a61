"""Celery's prefork pool, on a Redis of its own that keeps nothing on disk. It stores no results."""

import asyncio
import os
import socket
import subprocess
import sys

import redis
from celery import Celery

from benchmarks import marks
from benchmarks.contestants import Contestant

app = Celery(task_ignore_result=True)  # It reads CELERY_BROKER_URL.
job = app.task(marks.mark, name="job")


class Adapter(Contestant):
    @staticmethod
    def process_settings():
        return [{"processes": n, "prefetch": p} for n in (2, 8, 32) for p in (4, 64)]

    async def install(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._run("redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "")
        os.environ["CELERY_BROKER_URL"] = url = f"redis://127.0.0.1:{port}"
        while self.started[0].poll() is None:
            await asyncio.sleep(0.2)
            try:
                redis.from_url(url).ping()
                return
            except redis.ConnectionError:
                continue
        sys.exit("redis-server has exited")

    async def add_bulk(self, payloads):
        with app.producer_or_acquire() as producer:
            for data in payloads:
                job.apply_async([data], producer=producer)

    async def start_processes(self, processes, prefetch):
        options = f"--concurrency {processes} --prefetch-multiplier {prefetch} --loglevel ERROR"
        alone = "--pool prefork --without-gossip --without-mingle --without-heartbeat"
        command = f"-m celery --quiet --app {__name__} worker {options} {alone}"
        self._run(sys.executable, *command.split())

    def _run(self, *command):
        quiet = os.environ | {"C_FORCE_ROOT": "1", "PYTHONWARNINGS": "ignore"}
        self.started += (subprocess.Popen(command, stdout=subprocess.DEVNULL, env=quiet),)
