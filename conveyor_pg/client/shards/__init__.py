"""Several databases, each with an install of its own, that an operator treats as one."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from typing import Self

from conveyor_pg._ops import Op, T
from conveyor_pg._ops.pauses import idle
from conveyor_pg.client.async_store import AsyncStore
from conveyor_pg.client.shards.core import ShardSet, Window
from conveyor_pg.client.store import Store
from conveyor_pg.errors import InvalidType
from conveyor_pg.values.options import Duration
from conveyor_pg.values.pauses import Pause, Resumed
from conveyor_pg.values.status import Status
from conveyor_pg.values.target import Target


class Shards:
    """Pauses and watches [several databases](scaling.md#pausing-every-shard) at once.

        Shards(Store(url_a), Store(url_b)).pause("emails", "send-email", reason="vendor outage")

    Results are by each shard's name, which is its key in `stores`. If a shard fails, or has not
    replied in `reply_timeout`, the call raises `ShardError`. It is safe to call again.
    """

    def __init__(self, *stores: Store, reply_timeout: Duration = "30s") -> None:
        for store in stores:
            if not isinstance(store, Store):
                raise InvalidType(
                    f"Shards takes one Store for each shard, not {type(store).__name__}"
                )
        self._set = ShardSet([store._database for store in stores], reply_timeout)
        self.stores = dict(zip(self._set.databases, stores, strict=True))

    def pause(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        duration: Duration | None = None,
        until: datetime | None = None,
        hold: str = "default",
        actor: str | None = None,
    ) -> dict[str, Pause]:
        """`Queue.pause` on every shard. Once it returns, no such job starts on any of them.

        Either name may be "__all__". If it raises `ShardError`, the shards that replied stay paused.
        """
        target = Target.parse_explicit(queue_name, job_name, group)
        return self._run(self._set.pause(target, reason, duration, until, hold, actor))

    def resume(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        hold: str = "default",
        force: bool = False,
        ramp: Duration | None = None,
        actor: str | None = None,
    ) -> dict[str, Resumed]:
        """`Queue.resume` on every shard. Without `force`, it lifts no hold but the one named."""
        target = Target.parse_explicit(queue_name, job_name, group)
        return self._run(self._set.resume(target, reason, hold, force, ramp, actor))

    @contextmanager
    def paused(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        timeout: Duration | None = None,
        resume_on_error: bool = False,
    ) -> Iterator[dict[str, Pause]]:
        """`Queue.paused` on every shard. The block runs only when all are paused and idle."""
        window = Window(self._set, Target.parse_explicit(queue_name, job_name, group))
        taken = self._run(window.open(reason, timeout))
        failure = None
        try:
            yield taken
        except BaseException as error:
            failure = error
            raise
        finally:
            self._run(window.close(failure, resume_on_error))

    def wait_until_idle(
        self,
        queue_name: str,
        job_name: str | None = None,
        timeout: Duration | None = None,
        *,
        group: str | None = None,
        on_progress: idle.Progress | None = None,
    ) -> None:
        """`Queue.wait_until_idle` on every shard, within one `timeout`."""
        target = Target.parse_explicit(queue_name, job_name, group)
        self._run(self._set.wait_until_idle(target, timeout, on_progress))

    def get_status(
        self, queue_name: str | None = None, *, groups: int = 10, exact: bool = True
    ) -> dict[str, Status]:
        """Each shard's `Store.get_status`."""
        return self._run(self._set.get_status(Target.parse(queue_name), groups, exact))

    def close(self) -> None:
        """Close every store."""
        for store in self.stores.values():
            store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _run(self, op: Op[T]) -> T:
        return next(iter(self._set.databases.values())).run(op)  # It only waits, so any will do.


class AsyncShards:
    """`Shards` for asyncio: `await AsyncShards(AsyncStore(url_a), AsyncStore(url_b)).pause("emails")`."""

    def __init__(self, *stores: AsyncStore, reply_timeout: Duration = "30s") -> None:
        for store in stores:
            if not isinstance(store, AsyncStore):
                raise InvalidType(
                    f"AsyncShards takes one AsyncStore for each shard, not {type(store).__name__}"
                )
        self._set = ShardSet([store._database for store in stores], reply_timeout)
        self.stores = dict(zip(self._set.databases, stores, strict=True))

    async def pause(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        duration: Duration | None = None,
        until: datetime | None = None,
        hold: str = "default",
        actor: str | None = None,
    ) -> dict[str, Pause]:
        """`AsyncQueue.pause` on every shard. Once it returns, no such job starts on any of them.

        Either name may be "__all__". If it raises `ShardError`, the shards that replied stay paused.
        """
        target = Target.parse_explicit(queue_name, job_name, group)
        return await self._run(self._set.pause(target, reason, duration, until, hold, actor))

    async def resume(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        hold: str = "default",
        force: bool = False,
        ramp: Duration | None = None,
        actor: str | None = None,
    ) -> dict[str, Resumed]:
        """`AsyncQueue.resume` on every shard. Without `force`, it lifts no hold but the one named."""
        target = Target.parse_explicit(queue_name, job_name, group)
        return await self._run(self._set.resume(target, reason, hold, force, ramp, actor))

    @asynccontextmanager
    async def paused(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        timeout: Duration | None = None,
        resume_on_error: bool = False,
    ) -> AsyncIterator[dict[str, Pause]]:
        """`AsyncQueue.paused` on every shard. The block runs only when all are paused and idle."""
        window = Window(self._set, Target.parse_explicit(queue_name, job_name, group))
        taken = await self._run(window.open(reason, timeout))
        failure = None
        try:
            yield taken
        except BaseException as error:
            failure = error
            raise
        finally:
            await self._run(window.close(failure, resume_on_error))

    async def wait_until_idle(
        self,
        queue_name: str,
        job_name: str | None = None,
        timeout: Duration | None = None,
        *,
        group: str | None = None,
        on_progress: idle.Progress | None = None,
    ) -> None:
        """`AsyncQueue.wait_until_idle` on every shard, within one `timeout`."""
        target = Target.parse_explicit(queue_name, job_name, group)
        await self._run(self._set.wait_until_idle(target, timeout, on_progress))

    async def get_status(
        self, queue_name: str | None = None, *, groups: int = 10, exact: bool = True
    ) -> dict[str, Status]:
        """Each shard's `AsyncStore.get_status`."""
        return await self._run(self._set.get_status(Target.parse(queue_name), groups, exact))

    async def close(self) -> None:
        """Close every store."""
        await asyncio.gather(*(store.close() for store in self.stores.values()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _run(self, op: Op[T]) -> T:
        return await next(iter(self._set.databases.values())).run_async(op)
