import asyncio
from dataclasses import dataclass

import awa

from benchmarks.contestants import Contestant


@dataclass
class Args:
    n: int
    text: str


class Adapter(Contestant):
    @staticmethod
    def settings(concurrency, distant):
        return [
            {"poll_interval_ms": poll, "claimers": claimers, "pool_size": 20}
            for poll, claimers in ((1, 1), (200, 1), (1, 4))
        ]

    async def install(self):
        self.client = awa.AsyncClient(self.url, max_connections=self.pool_size)
        await self.client.migrate()
        await self.client.install_queue_storage()

    async def add(self, data):
        await self.client.insert(Args(**data), queue="q")

    async def add_bulk(self, payloads):
        await self.client.enqueue_many_copy([Args(**data) for data in payloads], queue="q")

    async def start(self, handler, concurrency, claimers, **setting):
        @self.client.task(Args, queue="q")
        async def handle(job):
            if seconds := handler():
                await asyncio.sleep(seconds)

        queue = {"name": "q", "max_workers": concurrency, "claimers": claimers}
        await self.client.start([queue], **setting)

    def sync_adder(self):
        client = awa.Client(self.url, max_connections=self.pool_size)
        return lambda data: client.insert(Args(**data), queue="q")

    async def pause(self):
        await self.client.pause_queue("q")

    async def resume(self):
        await self.client.resume_queue("q")
