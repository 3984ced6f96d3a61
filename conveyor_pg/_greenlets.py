"""Living with gevent and eventlet, whose "threads" are greenlets that share one real thread."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def threads_patched_by() -> str | None:
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("threading"):
        return "gevent"
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.is_monkey_patched("thread"):
        return "eventlet"
    return None


@contextmanager
def hidden_from_other_greenlets() -> Iterator[None]:
    """Keeps an event loop that runs inside the block to the current greenlet.

    asyncio notes the running loop and task for the real thread. Every other greenlet would then
    seem to be in async code, where Django refuses queries and no second loop can start.
    """
    if threads_patched_by() is None:
        yield
        return
    greenlet = sys.modules["greenlet"]
    ours = greenlet.getcurrent()
    loop: asyncio.AbstractEventLoop | None = None
    task: asyncio.Task[Any] | None = None

    def on_switch(event: str, origin_and_target: tuple[object, object]) -> None:
        nonlocal loop, task
        origin, target = origin_and_target
        if origin is ours and (loop := asyncio._get_running_loop()):
            if task := asyncio.current_task(loop):
                asyncio._leave_task(loop, task)
            asyncio._set_running_loop(None)
        if earlier_tracer is not None:
            earlier_tracer(event, origin_and_target)
        if target is ours and loop:
            asyncio._set_running_loop(loop)
            if task:
                asyncio._enter_task(loop, task)

    earlier_tracer = greenlet.settrace(on_switch)
    try:
        yield
    finally:
        ours = None
        if greenlet.gettrace() is on_switch:
            greenlet.settrace(earlier_tracer)
