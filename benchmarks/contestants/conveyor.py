from benchmarks.contestants import Contestant
from conveyor_pg import AsyncQueue, AsyncStore, AsyncWorker, NewJob, migrate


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

    def sync_adder(self):
        return lambda data: self.queue.sync.add("job", data)

    async def pause(self):
        await self.queue.pause()

    async def resume(self):
        await self.queue.resume()
