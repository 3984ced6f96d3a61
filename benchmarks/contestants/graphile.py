"""graphile-worker, on Node.js, with its local queue and batched completion. It only drains."""

import json
import os
import subprocess
from pathlib import Path

import psycopg

from benchmarks.contestants import Contestant
from benchmarks.environments import CACHE

ADD = """select count(*) from graphile_worker.add_jobs(array(
           select ('job', data, null, null, null, null, null, null)::graphile_worker.job_spec
           from json_array_elements(%s::json) data))"""


class Adapter(Contestant):
    @staticmethod
    def settings(concurrency, distant):
        pairs = ((500, 0), (2000, 0), (2000, 25), (5000, 0))
        return [{"local_queue": size, "delay_ms": delay} for size, delay in pairs]

    async def install(self):
        self.command = ["node", Path(__file__).with_suffix(".mjs"), CACHE / "graphile", self.url]
        subprocess.run(self.command, check=True)
        self.connection = psycopg.connect(self.url, autocommit=True)

    async def add_bulk(self, payloads):
        self.connection.execute(ADD, [json.dumps(payloads)])

    async def start(self, handler, concurrency, local_queue, delay_ms):
        settings = {
            "concurrentJobs": concurrency,
            "localQueue": {"size": local_queue},
            "completeJobBatchDelay": delay_ms,
            "failJobBatchDelay": delay_ms,
        }
        self.follow_marks(handler)
        os.environ.update(NODE_ENV="production", NO_LOG_SUCCESS="1")
        self.run(*self.command, json.dumps(settings))
