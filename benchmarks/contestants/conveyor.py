import asyncio

import conveyor_pg
from benchmarks import marks
from benchmarks.contestants import Contestant
from conveyor_pg import AsyncQueue, AsyncStore, AsyncWorker, NewJob, migrate


def mark(job):
    marks.mark(job.data)


def echo(number):
    return number


async def echo_async(number):
    return number


def take_steps(job):
    steps = conveyor_pg.Steps(job)  # Release 0.1, which has none, imports this file too.
    return sum(steps.run(f"step-{n}", echo, n) for n in range(job.data))


async def take_steps_async(job):
    steps = conveyor_pg.AsyncSteps(job)
    return sum([await steps.run(f"step-{n}", echo_async, n) for n in range(job.data)])


class Adapter(Contestant):
    @staticmethod
    def pool_settings():
        return [{}]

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
            if seconds := handler():
                await asyncio.sleep(seconds)

        call = (lambda job: handler()) if threads else handle
        await AsyncWorker("q", call, store=self.queue.store, concurrency=concurrency).start()

    @staticmethod
    def process_settings():
        return [{"processes": n} for n in (32, 8, 2)]

    async def start_processes(self, processes):
        store = self.queue.store
        worker = AsyncWorker("q", mark, store=store, concurrency=processes, isolation="process")
        worker.pause()
        await worker.start()
        await asyncio.sleep(0.1 * processes)  # It has waited only for the first child.
        worker.resume()

    async def start_steps(self, jobs, steps, is_async, processes=None):
        handler, results = take_steps_async if is_async else take_steps, asyncio.Queue()
        options = {"isolation": "process"} if processes else {}
        store = self.queue.store
        worker = AsyncWorker("q", handler, store=store, concurrency=processes or jobs, **options)
        worker.events.on("completed", lambda event: results.put_nowait(event.job.result))
        await worker.start()
        await asyncio.sleep(0.1 * (processes or 0))

        async def run_jobs():
            await self.queue.add_bulk([NewJob("job", steps)] * jobs)
            return [await results.get() for _ in range(jobs)]

        return run_jobs

    def sync_adder(self):
        queue = self.queue.sync
        return lambda data: queue.add("job", data)

    async def pause(self):
        await self.queue.pause()

    async def resume(self):
        await self.queue.resume()
