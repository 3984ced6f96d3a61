"""DBOS, whose job is a workflow on a queue. Its ordered groups are a partitioned queue."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy
from dbos import DBOS, DBOSClient

from benchmarks.contestants import Contestant

OPTIONS = {"queue_name": "q", "workflow_name": "job", "app_version": "1"}


class Adapter(Contestant):
    batch = 1000
    partitions = None

    @staticmethod
    def settings(concurrency, distant):
        return [{"polling_interval_sec": s, "pool_size": 20} for s in (0.01, 0.001, 0.1)]

    def _launch(self, queues):
        config = {"name": "bench", "system_database_url": self.url, "log_level": "ERROR"}
        DBOS(config=config | {"application_version": "1", "sys_db_pool_size": self.pool_size})
        DBOS.listen_queues(queues)
        DBOS.launch()

    def _register(self, **limits):
        DBOS.register_queue(
            "q", partition_concurrency=self.partitions, on_conflict="always_update", **limits
        )

    async def install(self):
        @DBOS.workflow(name="job")
        async def handle(data):
            if seconds := self.handler():
                await asyncio.sleep(seconds)

        await asyncio.to_thread(self._launch, [])
        await asyncio.to_thread(self._register)
        self.client = DBOSClient(
            system_database_url=self.url, system_database_pool_size=self.pool_size
        )
        self.engine = sqlalchemy.create_engine(self.url.replace("://", "+psycopg://", 1))

    async def add(self, data):
        await self.client.enqueue_async(OPTIONS.copy(), data)

    async def add_now(self, data):
        """It has no notification for a new job, but a process may wake its own worker."""
        self.client.enqueue(OPTIONS.copy(), data)
        DBOS.wake_queue("q")

    def sync_adder(self):
        return lambda data: self.client.enqueue(OPTIONS.copy(), data)

    async def add_bulk(self, payloads):
        self._add_together((OPTIONS.copy(), data) for data in payloads)

    async def add_ordered(self, payloads, groups):
        self.partitions = 1
        options = (OPTIONS | {"queue_partition_key": group} for group in groups)
        self._add_together(zip(options, payloads, strict=True))

    def _add_together(self, jobs):
        with self.engine.begin() as connection:
            for options, data in jobs:
                self.client.enqueue_in_transaction(connection, options, data)

    async def start(self, handler, concurrency, **setting):
        """The settings are stored first, as a running queue takes seconds to shorten its polls."""
        self.handler = handler
        await asyncio.to_thread(self._register, worker_concurrency=concurrency, **setting)
        await asyncio.to_thread(DBOS.destroy)
        await asyncio.to_thread(self._launch, ["q"])

    async def start_steps(self, jobs, steps, is_async):
        """Its workflows are called directly, which is quicker than through one of its queues."""

        @DBOS.step()
        def echo(number):
            return number

        @DBOS.step()
        async def echo_async(number):
            return number

        @DBOS.workflow()
        def take_steps(count):
            return sum(echo(n) for n in range(count))

        @DBOS.workflow()
        async def take_steps_async(count):
            return sum([await echo_async(n) for n in range(count)])

        await asyncio.to_thread(DBOS.destroy)
        await asyncio.to_thread(self._launch, [])
        loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(jobs)

        def start():
            if is_async:
                return take_steps_async(steps)
            return loop.run_in_executor(threads, take_steps, steps)

        return lambda: asyncio.gather(*(start() for _ in range(jobs)))
