"""Puts middleware around a handler."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import Any

from conveyor_pg.values.job import Job
from conveyor_pg.values.middleware import Middleware


@contextmanager
def _noting_return(job: Job[Any]) -> Iterator[None]:
    """Middleware that reads `job.stop_reason` on its way out must not count as the handler's reading."""
    try:
        yield
    finally:
        job._worker().on_handler_return()


def wrap(
    handler: Callable[[Job[Any]], Any], is_async: bool, middleware: Sequence[Middleware]
) -> Callable[[Job[Any]], Any]:
    async def call_async(job: Job[Any]) -> Any:
        async with AsyncExitStack() as entered:
            for each in middleware:
                await entered.enter_async_context(each.around_async_handler(job))
            with _noting_return(job):
                return await handler(job)

    def call(job: Job[Any]) -> Any:
        with ExitStack() as entered:
            for each in middleware:
                entered.enter_context(each.around_handler(job))
            try:
                result = handler(job)
            except BaseException:
                job._worker().on_handler_return()
                raise
            if inspect.isawaitable(result):  # a lambda around an `async def`: the work is to come
                return finish(job, entered.pop_all(), result)
            job._worker().on_handler_return()
            return result

    async def finish(job: Job[Any], entered: ExitStack, work: Awaitable[object]) -> object:
        async with AsyncExitStack() as more:
            more.enter_context(entered)
            if inspect.iscoroutine(work):
                more.callback(work.close)  # a hook may raise before it has started
            for each in middleware:
                if type(each).around_async_handler is not Middleware.around_async_handler:
                    await more.enter_async_context(each.around_async_handler(job))
            with _noting_return(job):
                return await work

    if not middleware:
        return handler
    return call_async if is_async else call
