"""A worker's options, once they have been checked."""

from typing import NamedTuple


class Settings(NamedTuple):
    weights: list[int] | None
    """One for each queue, or None if an earlier queue is always preferred."""
    concurrency: int
    lease: float
    poll_interval: float
    retention: dict[str, float]
    """For each finished state that is pruned, how long its jobs are kept."""
    is_lifo: bool = False

    @property
    def heartbeat_interval(self) -> float:
        """Also the time between rounds of rescue and retention."""
        return min(self.lease / 6, 5)
