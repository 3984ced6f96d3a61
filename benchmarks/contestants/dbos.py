"""DBOS is raced only on steps, and on ordered groups, which it calls a partitioned queue."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy
from dbos import DBOS, DBOSClient

from benchmarks.contestants import Contestant


class Adapter(Contestant):
    @staticmethod
    def settings(concurrency):
        return [{"polling_interval_sec": seconds} for seconds in (0.001, 0.01, 0.1)]

    def _launch(self, queues, pool_size=20, **limits):
        config = {"name": "bench", "system_database_url": self.url, "log_level": "ERROR"}
        DBOS(config=config | {"application_version": "1", "sys_db_pool_size": pool_size})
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

    async def start_steps(self, jobs, steps, is_async, pool_size):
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
        await asyncio.to_thread(self._launch, [], pool_size)
        loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(jobs)

        def start():
            if is_async:
                return take_steps_async(steps)
            return loop.run_in_executor(threads, take_steps, steps)

        return lambda: asyncio.gather(*(start() for _ in range(jobs)))
