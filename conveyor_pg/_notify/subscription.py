"""One subscriber to pause events or to job events."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from conveyor_pg._event_loop import call_on
from conveyor_pg.values.events import Listener, call_listener
from conveyor_pg.values.target import Target

_THREAD_NAME = "conveyor-events"


class Subscription:
    """What `store.subscribe` returns. `close()` ends it, as does leaving its `with` block."""

    def __init__(
        self,
        target: Target,
        listener: Listener,
        loop: asyncio.AbstractEventLoop | None,
        on_close: Callable[["Subscription"], object],
    ) -> None:
        self._target, self._listener = target, listener
        self._loop, self._on_close = loop, on_close
        self._is_closed = False

    def close(self) -> None:
        """Stop hearing events. It is harmless to repeat."""
        self._is_closed = True
        self._on_close(self)

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _deliver(self, event: object) -> None:
        if not self._is_closed:
            call_listener(self._listener, event)


def on_events_thread() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)


class Dispatcher:
    """Calls each subscriber on its own event loop, or else on the events thread.

    Subscribers never run on the listener's thread, so that a slow one delays no worker's wake-up.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, _THREAD_NAME)

    def deliver(self, subscription: Subscription, event: object) -> None:
        if subscription._loop is None:
            self.submit(subscription._deliver, event)
        else:
            call_on(subscription._loop, subscription._deliver, event)

    def submit(self, callback: Callable[..., object], *args: object) -> None:
        """Runs a callback on the events thread, after the events that are already queued there."""
        with suppress(RuntimeError):  # The interpreter is exiting.
            self._thread.submit(callback, *args)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
