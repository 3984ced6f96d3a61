import asyncio

from oban import Oban, worker
from oban.schema import install

from benchmarks.contestants import Contestant


@worker(queue="q")
class Work:
    async def process(self, job):
        if seconds := Work.handler():
            await asyncio.sleep(seconds)


class Adapter(Contestant):
    @staticmethod
    def settings(concurrency, distant):
        return [{"debounce_interval": seconds} for seconds in (0, 0.001, 0.005)]

    async def install(self):
        size = self.pool_size
        self.pool = await Oban.create_pool(self.url, min_size=size, max_size=size)
        await install(self.pool)
        self.oban = Oban(pool=self.pool, name="client")

    async def add(self, data):
        await self.oban.enqueue(Work.new(data))

    async def add_bulk(self, payloads):
        await self.oban.enqueue_many([Work.new(data) for data in payloads])

    async def start(self, handler, concurrency, **setting):
        Work.handler = handler
        self.oban = Oban(pool=self.pool, queues={"q": {"limit": concurrency, **setting}})
        await self.oban.start()

    async def pause(self):
        await self.oban.pause_queue("q")
        await asyncio.sleep(0.02)  # its pause is a message, with no reply

    async def resume(self):
        await self.oban.resume_queue("q")
