"""Webhooks to 500 endpoints, of which one floods the queue and one is down.

Each endpoint is a group. The endpoints are simulated in this process, so nothing uses the network.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from conveyor_pg import AsyncQueue, AsyncStore, AsyncWorker, Job, NewJob

QUIET = [f"shop-{number}" for number in range(498)]
FLOOD, BACKLOG = 2000, 30


class Endpoints:
    def __init__(self) -> None:
        self.down = {"down"}
        self.delivered: list[str] = []
        self.refused = self.most_at_once = 0
        self._open: Counter[str] = Counter()

    async def deliver(self, job: Job) -> None:
        endpoint = job.group or ""
        if endpoint in self.down:
            self.refused += 1
            raise ConnectionRefusedError(endpoint)
        self._open[endpoint] += 1
        self.most_at_once = max(self.most_at_once, self._open[endpoint])
        await asyncio.sleep(0.001)
        self._open[endpoint] -= 1
        self.delivered.append(endpoint)


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def events(endpoint: str, count: int) -> list[NewJob]:
    return [NewJob("deliver", {"event": number}, group=endpoint) for number in range(count)]


async def main() -> None:
    endpoints = Endpoints()
    delivered = endpoints.delivered
    async with AsyncStore() as store:
        queue = AsyncQueue(
            "hooks", store=store, backoff="100ms", max_backoff="1s", max_attempts=100
        )

        # The flood is added first. Without groups, everyone else would wait behind it.
        await queue.add_bulk(events("flood", FLOOD) + events("down", BACKLOG))
        await queue.add_bulk(job for endpoint in QUIET for job in events(endpoint, 1))
        await queue.set_group_limit(concurrency=4)
        await queue.set_breaker("deliver", failures=5, cooldown="500ms", ramp=None, per_group=True)

        async with AsyncWorker("hooks", endpoints.deliver, store=store, concurrency=20):
            await until(lambda: len(delivered) == FLOOD + len(QUIET))
            last = max(place for place, endpoint in enumerate(delivered) if endpoint != "flood")
            ahead = delivered[:last].count("flood")
            print(
                f"turns: all {len(QUIET)} quiet endpoints were served after {ahead} of {FLOOD} flood jobs"
            )
            print(f"limit: no endpoint had more than {endpoints.most_at_once} requests at once")

            while not (paused := [each.group for each in await queue.get_groups() if each.paused]):
                await asyncio.sleep(0.02)
            print(f"breaker: it paused only {paused}, after {endpoints.refused} refused requests")
            endpoints.down.clear()
            await until(lambda: delivered.count("down") == BACKLOG)
            print(f"breaker: 'down' came back, and got all {BACKLOG} of its events")

            await queue.pause(group="flood", reason="unpaid", actor="billing")
            held, _ = await queue.add_bulk(events("flood", 1) + events("shop-0", 1))
            await until(lambda: delivered.count("shop-0") == 2)
            print("pause:", (await queue.explain(held.id)).text.splitlines()[1])
            await queue.resume(group="flood")
            await queue.wait_until_finished(held.id, timeout="1m")
            print(f"resumed: {len(delivered)} events were delivered in all")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Each refused request would be logged.
    asyncio.run(main())
