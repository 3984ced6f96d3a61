"""DBOS is raced only on ordered groups, which it calls a partitioned queue."""

import asyncio

import sqlalchemy
from dbos import DBOS, DBOSClient

from benchmarks.contestants import Contestant


class Adapter(Contestant):
    @staticmethod
    def settings(concurrency):
        return [{"polling_interval_sec": seconds} for seconds in (0.001, 0.01, 0.1)]

    def _launch(self, queues, **limits):
        config = {"name": "bench", "system_database_url": self.url, "log_level": "ERROR"}
        DBOS(config=config | {"application_version": "1"})
        DBOS.listen_queues(queues)
        DBOS.launch()
        DBOS.register_queue("q", partition_concurrency=1, on_conflict="always_update", **limits)

    async def install(self):
        @DBOS.workflow(name="job")
        async def handle(data):
            self.handler()

        await asyncio.to_thread(self._launch, [])
        self.client = DBOSClient(system_database_url=self.url)
        self.engine = sqlalchemy.create_engine(self.url.replace("://", "+psycopg://", 1))

    async def add_ordered(self, payloads, groups):
        def add():
            with self.engine.begin() as connection:
                for data, group in zip(payloads, groups, strict=True):
                    options = {"queue_name": "q", "workflow_name": "job", "app_version": "1"}
                    options["queue_partition_key"] = group
                    self.client.enqueue_in_transaction(connection, options, data)

        await asyncio.to_thread(add)

    async def start(self, handler, concurrency, **setting):
        self.handler = handler
        await asyncio.to_thread(DBOS.destroy)
        await asyncio.to_thread(self._launch, ["q"], worker_concurrency=concurrency, **setting)
