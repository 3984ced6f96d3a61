"""How a loop that has nothing to do sleeps, and how it waits out a fault."""

import asyncio
import random


class Wakeup:
    """An event for one waiter. It stays set until a wait ends, so no wake-up is lost."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        self.is_set = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, seconds: float) -> None:
        if not self.is_set and seconds > 0:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(min(seconds, 3600), self.set)
            try:
                await self._waiter
            finally:
                timer.cancel()
        self.is_set = False


def retry_delay(failures: int) -> float:
    """Grows from 10 ms to a second, with jitter so that workers do not all retry together."""
    return (
        min(1.0, 0.025 * 2 ** min(failures, 6)) * random.uniform(0.5, 1) if failures > 1 else 0.01
    )
