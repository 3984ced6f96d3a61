"""Finds grouped jobs that have lost their tickets, and removes what quiet groups have left behind."""

from conveyor_pg._ops import Op, statement


class GroupSweeper:
    """Each call reads one page of the queue's groups, and the next goes on from there."""

    def __init__(self, queue_name: str) -> None:
        self._queue_name = queue_name
        self._ticket_group = self._gate_group = ""

    def __call__(self) -> Op[bool]:
        [(self._ticket_group, self._gate_group, has_acted)] = yield statement(
            "workers/sweep_groups",
            queue=self._queue_name,
            ticket_group=self._ticket_group,
            gate_group=self._gate_group,
        )
        return bool(has_acted)
