"""Hooks around adding jobs and around running them."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
)
from typing import Any

from conveyor_pg import _checks
from conveyor_pg.values.events import Events
from conveyor_pg.values.job import Job
from conveyor_pg.values.options import NewJob


class Middleware:
    """Override what you need, and pass `middleware=[...]` to a store or a worker.

    The first in the list is the outermost, and a store's are outside its workers' own.

        class Tenant(Middleware):
            @contextmanager
            def around_handler(self, job):
                with use_tenant(job.meta["tenant"]):
                    yield
    """

    # If true, it is entered in the worker, even around a handler that runs in a child process.
    _stays_in_worker = False

    def around_add(
        self, queue_name: str, jobs: Sequence[NewJob]
    ) -> AbstractContextManager[Mapping[str, str] | None]:
        """Entered around each call that adds jobs. Up to 8 KiB that it yields joins their `meta`."""
        return nullcontext()

    def around_handler(self, job: Job[Any]) -> AbstractContextManager[object]:
        """Entered in the handler's own thread or task. What it raises is the handler's error."""
        return nullcontext()

    def around_async_handler(self, job: Job[Any]) -> AbstractAsyncContextManager[object]:
        """For an `async def` handler, if you need to await. By default it is `around_handler`."""
        return _entering(self.around_handler(job))

    def _check_can_isolate(self) -> None:
        """Raises if handlers must not run in child processes just now."""

    def _listen_to(self, events: Events) -> None:
        """Called at each start of a worker. Sentry uses it to hear of failures outside a handler."""


@asynccontextmanager
async def _entering(manager: AbstractContextManager[object]) -> AsyncIterator[None]:
    with manager:
        yield


def check_middleware(given: Iterable[Middleware]) -> list[Middleware]:
    if not isinstance(given, Iterable):
        raise _checks.wrong_type("middleware", "a list", given)
    listed = list(given)
    for each in listed:
        if not isinstance(each, Middleware):
            raise _checks.wrong_type("each middleware", "an instance of Middleware", each)
    return listed
