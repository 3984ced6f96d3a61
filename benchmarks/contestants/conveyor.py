import asyncio

from benchmarks import marks
from benchmarks.contestants import Contestant
from conveyor_pg import AsyncQueue, AsyncStore, AsyncWorker, NewJob, migrate


def mark(job):
    marks.mark(job.data)


class Adapter(Contestant):
    async def install(self):
        migrate(self.url)
        self.queue = AsyncQueue("q", store=AsyncStore(self.url))

    async def add(self, data):
        await self.queue.add("job", data)

    async def add_bulk(self, payloads):
        await self.queue.add_bulk([NewJob("job", data) for data in payloads])

    async def add_ordered(self, payloads, groups):
        pairs = zip(payloads, groups, strict=True)
        await self.queue.add_bulk([NewJob("job", d, group=g, ordered=True) for d, g in pairs])

    async def start(self, handler, concurrency, threads=False):
        async def handle(job):
            handler()

        call = (lambda job: handler()) if threads else handle
        await AsyncWorker("q", call, store=self.queue.store, concurrency=concurrency).start()

    @staticmethod
    def process_settings():
        return [{"processes": n} for n in (2, 8, 32)]

    async def start_processes(self, processes):
        store = self.queue.store
        worker = AsyncWorker("q", mark, store=store, concurrency=processes, isolation="process")
        worker.pause()
        await worker.start()
        await asyncio.sleep(0.1 * processes)  # It has waited only for the first child.
        worker.resume()

    def sync_adder(self):
        return lambda data: self.queue.sync.add("job", data)

    async def pause(self):
        await self.queue.pause()

    async def resume(self):
        await self.queue.resume()
