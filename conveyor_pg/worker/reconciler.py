"""Compares the claims that a worker holds with those that the database has in its name.

They differ after a cancel, after a rescue of a worker that was alive, and after a lost reply.
"""

from time import monotonic

from conveyor_pg._ops import Op
from conveyor_pg._ops.claim import get_claims
from conveyor_pg._ops.workers import Lease
from conveyor_pg.worker.completer import Completer
from conveyor_pg.worker.runner import Runner
from conveyor_pg.worker.slots import Slots


class Reconciler:
    def __init__(
        self, lease: Lease, interval: float, slots: Slots, runner: Runner, completer: Completer
    ) -> None:
        self._lease, self._interval = lease, interval
        self._slots, self._runner, self._completer = slots, runner, completer
        self.due_at = 0.0

    def request(self) -> None:
        self.due_at = 0

    def reconcile(self) -> Op[None]:
        """No fetch may be in flight, or its jobs would look like those of a lost reply."""
        self.due_at = monotonic() + self._interval
        on_record = yield from get_claims(self._lease)
        for call, attempt in self._slots.running():
            if (key := (attempt.claim.id, attempt.claim.claim)) not in on_record:
                self._completer.mark_lost(attempt)
                self._runner.stop(call, "release", attempt)
            elif on_record.pop(key):  # Someone has asked to cancel it.
                self._runner.stop(call, "cancel", attempt)
        finished = {(each.claim.id, each.claim.claim) for each in self._completer.pending()}
        self._completer.give_back_orphans(on_record.keys() - finished)
