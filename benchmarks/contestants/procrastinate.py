import asyncio

import procrastinate

from benchmarks.contestants import Contestant


class Adapter(Contestant):
    @staticmethod
    def settings(concurrency, distant):
        return [{"pool_size": size} for size in ((30, 10) if distant else (10,))]

    async def install(self):
        self.pool = {"conninfo": self.url, "min_size": self.pool_size, "max_size": self.pool_size}
        self.app = procrastinate.App(connector=procrastinate.PsycopgConnector(**self.pool))

        @self.app.task(name="job", queue="q")
        async def handle(**data):
            if seconds := self.handler():
                await asyncio.sleep(seconds)

        self.job = handle
        await self.app.open_async()
        await self.app.schema_manager.apply_schema_async()

    async def add(self, data):
        await self.job.defer_async(**data)

    async def add_bulk(self, payloads):
        await self.job.batch_defer_async(*payloads)

    async def add_ordered(self, payloads, groups):
        by_group = {}
        for data, group in zip(payloads, groups, strict=True):
            by_group.setdefault(group, []).append(data)
        for group, batch in by_group.items():
            await self.job.configure(lock=group).batch_defer_async(*batch)

    async def start(self, handler, concurrency):
        self.handler = handler
        self.task = asyncio.create_task(
            self.app.run_worker_async(concurrency=concurrency, install_signal_handlers=False)
        )

    def sync_adder(self):
        app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector(**self.pool)).open()
        deferrer = app.configure_task("job", queue="q")
        return lambda data: deferrer.defer(**data)
