import asyncio
from itertools import cycle

from bullmq import Queue, Worker

from benchmarks.contestants import Contestant


class Adapter(Contestant):
    async def install(self):
        self.options = {"backend": "postgres", "connection": self.url}
        self.queue = Queue("q", self.options)
        await self.queue.getJobCounts()

    async def add(self, data):
        await self.queue.add("job", data)

    async def pooled_adder(self):
        """Each of its queues has one connection, so the pool is of queues."""
        queues = cycle([Queue("q", self.options) for _ in range(self.pool_size)])
        return lambda data: next(queues).add("job", data)

    async def add_bulk(self, payloads):
        await self.queue.addBulk([{"name": "job", "data": data} for data in payloads])

    async def start(self, handler, concurrency):
        async def handle(job, token):
            if seconds := handler():
                await asyncio.sleep(seconds)

        self.worker = Worker("q", handle, self.options | {"concurrency": concurrency})

    async def pause(self):
        await self.queue.pause()

    async def resume(self):
        await self.queue.resume()
