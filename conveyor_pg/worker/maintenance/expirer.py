"""Cancels the jobs that have expired."""

import logging

from conveyor_pg._ops import Op, statement

logger = logging.getLogger("conveyor_pg.worker")


class Expirer:
    """It logs once it has caught up, so that a million jobs make one line."""

    def __init__(self, queue_name: str) -> None:
        self._queue_name = queue_name
        self._unlogged = 0

    def __call__(self) -> Op[bool]:
        [(expired, has_more)] = yield statement("jobs/sweep_expiries", queue=self._queue_name)
        self._unlogged += expired
        if self._unlogged and not has_more:
            logger.warning("cancelled %d expired jobs in %r", self._unlogged, self._queue_name)
            self._unlogged = 0
        return bool(expired or has_more)
