"""Deletes finished jobs once their retention has passed.

A sweep also reads what it cannot delete: names with nothing due, children that a parent needs, and
jobs in a dedup window. It then rests in proportion, so that those cost little however many they are.
While a sweep of everything rests, shorter ones take the jobs that have fallen due since.
"""

from time import monotonic

from conveyor_pg._ops import Op, workers
from conveyor_pg._ops.workers import Sweep

_WASTE_PER_INTERVAL = 1000  # jobs read in vain
_JOBS_PER_NAME = 5  # Finding a name costs about as much as reading this many.


class Pruner:
    def __init__(self, queue_name: str, retention: dict[str, float], interval: float) -> None:
        self._states = [_StatePruner(queue_name, *each, interval) for each in retention.items()]

    def __call__(self) -> Op[bool]:
        # While any sweep is under way, the others do not start again.
        for state in [state for state in self._states if state.sweep] or self._states:
            yield from state.prune()
        return any(state.sweep for state in self._states)


class _StatePruner:
    def __init__(self, queue_name: str, state: str, seconds: float, interval: float) -> None:
        self._queue_name, self._state, self._seconds = queue_name, state, seconds
        self._interval = interval
        self.sweep: Sweep | None = None
        self._swept_until: str | None = None
        self._next_sweep_at = self._next_whole_sweep_at = 0.0

    def prune(self) -> Op[None]:
        if self.sweep is None:
            if monotonic() < self._next_sweep_at:
                return
            is_whole = monotonic() >= self._next_whole_sweep_at
            self.sweep = Sweep(since=None if is_whole else self._swept_until)
        sweep = self.sweep
        if (yield from workers.prune_jobs(self._queue_name, self._state, self._seconds, sweep)):
            self.sweep, self._swept_until = None, sweep.until
            self._next_sweep_at = self._after(sweep.names * _JOBS_PER_NAME)
            if sweep.since is None:
                self._next_whole_sweep_at = self._after(sweep.kept)

    def _after(self, wasted: int) -> float:
        return monotonic() + wasted // _WASTE_PER_INTERVAL * self._interval
