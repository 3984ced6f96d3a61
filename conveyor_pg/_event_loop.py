"""Helpers for code that may run inside or outside an asyncio event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def call_on(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object
) -> None:
    """Schedules a callback on a loop, from any thread. It does nothing if the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)
