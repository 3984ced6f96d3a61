"""Puts middleware around a handler."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from itertools import product
from typing import Any

from conveyor_pg.values.job import Job
from conveyor_pg.values.middleware import Middleware

Given = Job[Any] | list[Job[Any]]
"""What a handler takes. For a batch, the middleware is entered once for each job."""


def _jobs(given: Given, middleware: Sequence[Middleware]) -> list[Job[Any]]:
    """It also leaves the middleware where the jobs' steps can find it."""
    jobs = given.copy() if isinstance(given, list) else [given]
    for job in jobs:
        job._channel.middleware = middleware
    return jobs


def _note_return(jobs: list[Job[Any]]) -> None:
    """Middleware that reads `job.stop_reason` on its way out must not count as the handler's reading."""
    for job in jobs:
        job._worker().on_handler_return()


def wrap(
    handler: Callable[[Any], Any], is_async: bool, middleware: Sequence[Middleware]
) -> Callable[[Any], Any]:
    async def call_async(given: Given) -> Any:
        async with AsyncExitStack() as entered:
            for job, each in product(jobs := _jobs(given, middleware), middleware):
                await entered.enter_async_context(each.around_async_handler(job))
            entered.callback(_note_return, jobs)
            return await handler(given)

    def call(given: Given) -> Any:
        with ExitStack() as entered:
            for job, each in product(jobs := _jobs(given, middleware), middleware):
                entered.enter_context(each.around_handler(job))
            try:
                result = handler(given)
            except BaseException:
                _note_return(jobs)
                raise
            if inspect.isawaitable(result):  # a lambda around an `async def`: the work is to come
                return finish(jobs, entered.pop_all(), result)
            _note_return(jobs)
            return result

    async def finish(jobs: list[Job[Any]], entered: ExitStack, work: Awaitable[object]) -> object:
        async with AsyncExitStack() as more:
            more.enter_context(entered)
            if inspect.iscoroutine(work):
                more.callback(work.close)  # a hook may raise before it has started
            for job, each in product(jobs, middleware):
                if type(each).around_async_handler is not Middleware.around_async_handler:
                    await more.enter_async_context(each.around_async_handler(job))
            more.callback(_note_return, jobs)
            return await work

    if not middleware:
        return handler
    return call_async if is_async else call
