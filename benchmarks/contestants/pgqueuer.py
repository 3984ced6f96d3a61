import asyncio
import json
from queue import SimpleQueue

import asyncpg
import psycopg
from pgqueuer.db import AsyncpgDriver, AsyncpgPoolDriver, SyncPsycopgDriver
from pgqueuer.qm import QueueManager
from pgqueuer.queries import Queries, SyncQueries

from benchmarks.contestants import Contestant


async def _keep(connection):
    """Spares each use of the pool the round trip in which asyncpg would reset the connection."""


class Adapter(Contestant):
    @staticmethod
    def settings(concurrency, distant):
        # It refuses a batch of more than half the cap, and so a cap of one.
        sizes = sorted({concurrency // share for share in (2, 3, 4, 10)} - {0}, reverse=True)
        pooled = [{"batch_size": size, "pooled": True} for size in sizes[:2] if distant]
        return [{"batch_size": size, "pooled": False} for size in sizes] + pooled

    async def _connect_pool(self):
        pool = await asyncpg.create_pool(
            self.url, min_size=self.pool_size, max_size=self.pool_size, reset=_keep
        )
        return Queries(AsyncpgPoolDriver(pool))

    async def _connect(self):
        return Queries(AsyncpgDriver(await asyncpg.connect(self.url)))

    async def install(self):
        self.queries = await self._connect()
        await self.queries.install()

    async def add(self, data):
        await self.queries.enqueue("job", json.dumps(data).encode())

    async def pooled_adder(self):
        self.queries = await self._connect_pool()
        return self.add

    async def add_bulk(self, payloads):
        encoded = [json.dumps(data).encode() for data in payloads]
        await self.queries.enqueue(["job"] * len(encoded), encoded, [0] * len(encoded))

    async def start(self, handler, concurrency, batch_size, pooled):
        manager = QueueManager(await (self._connect_pool() if pooled else self._connect()))

        @manager.entrypoint("job")
        async def handle(job):
            if seconds := handler():
                await asyncio.sleep(seconds)

        self.task = asyncio.create_task(
            manager.run(batch_size=batch_size, max_concurrent_tasks=concurrency)
        )

    def sync_adder(self):
        """Its blocking driver takes one connection, so the pool is of drivers."""
        pool = SimpleQueue()
        for _ in range(self.pool_size):
            pool.put(SyncQueries(SyncPsycopgDriver(psycopg.connect(self.url, autocommit=True))))

        def add(data):
            queries = pool.get()
            queries.enqueue("job", json.dumps(data).encode())
            pool.put(queries)

        return add
