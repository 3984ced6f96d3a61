"""Compares the claims that a worker holds with those that the database has in its name.

They differ after a cancel, after a rescue of a worker that was alive, and after a lost reply. Only the
last leaves claims that the worker does not know of. Finding those means reading every active job of its
queues, so it does that after a fault, and otherwise rarely.
"""

import math
from collections.abc import Callable
from time import monotonic

from conveyor_pg._ops import Op
from conveyor_pg._ops.claim import check_claims, get_claims
from conveyor_pg._ops.workers import Lease
from conveyor_pg.worker.completer import Completer
from conveyor_pg.worker.runner import Runner
from conveyor_pg.worker.slots import Slots

_SCAN_INTERVAL = 60.0
_REST_PER_SCAN = 5000  # times as long as the scan took, so that a larger fleet scans less often


class Reconciler:
    def __init__(
        self,
        lease: Lease,
        interval: float,
        slots: Slots,
        runner: Runner,
        completer: Completer,
        count_losses: Callable[[], int],
    ) -> None:
        """`count_losses` rises when a session is lost, which may have been in a failover."""
        self._lease, self._interval = lease, interval
        self._slots, self._runner, self._completer = slots, runner, completer
        self._count_losses, self._losses = count_losses, count_losses()
        self.due_at = 0.0
        self._scan_at, self._fault_at = monotonic() + _SCAN_INTERVAL, -math.inf

    def request(self) -> None:
        self.due_at = 0

    def on_fault(self) -> None:
        """A call may have claimed jobs that we never heard of."""
        self.due_at = self._scan_at = 0
        self._fault_at = monotonic()

    def reconcile(self) -> Op[None]:
        """No fetch may be in flight, or its jobs would look like those of a lost reply."""
        if self._losses != (losses := self._count_losses()):
            self._losses = losses
            self.on_fault()
        began = monotonic()
        self.due_at = began + self._interval
        if is_scan := began >= self._scan_at:
            on_record = yield from get_claims(self._lease)
            rest = max(_SCAN_INTERVAL, _REST_PER_SCAN * (monotonic() - began))
            # A call that we gave up on may commit yet, so scans thin out slowly after a fault.
            self._scan_at = began + min(rest, (began - self._fault_at) / 2)
        else:
            ids = [attempt.claim.id for _, attempt in self._slots.running()]
            on_record = yield from check_claims(self._lease, ids)
        for call, attempt in self._slots.running():
            if (key := (attempt.claim.id, attempt.claim.claim)) not in on_record:
                self._completer.mark_lost(attempt)
                self._runner.stop(call, "release", attempt)
            elif on_record.pop(key):  # Someone has asked to cancel it.
                self._runner.stop(call, "cancel", attempt)
        if is_scan:
            finished = {(each.claim.id, each.claim.claim) for each in self._completer.pending()}
            self._completer.give_back_orphans(on_record.keys() - finished)
