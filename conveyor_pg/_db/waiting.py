"""How a loop that has nothing to do sleeps, and how it waits out a fault."""

import asyncio
import random


class Wakeup:
    """Wakes one sleeper. A ring is kept until it is heard, so none is lost between waits."""

    def __init__(self) -> None:
        self.has_rung = False
        self._sleeper: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self.has_rung = True
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def wait(self, seconds: float) -> None:
        if not self.has_rung and seconds > 0:
            loop = asyncio.get_running_loop()
            self._sleeper = loop.create_future()
            timer = loop.call_later(min(seconds, 3600), self.ring)
            try:
                await self._sleeper
            finally:
                timer.cancel()
        self.has_rung = False


def retry_delay(failures: int) -> float:
    """At once after the first failure, then up to a second, spread so a fleet does not stampede."""
    return (
        min(1.0, 0.025 * 2 ** min(failures, 6)) * random.uniform(0.5, 1) if failures > 1 else 0.01
    )
