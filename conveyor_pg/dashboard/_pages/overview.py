"""The overview and its charts."""

from typing import Literal, NamedTuple

from conveyor_pg import Backlog, Status, Store
from conveyor_pg.dashboard import _charts
from conveyor_pg.dashboard._pages.common import Context, Page
from conveyor_pg.values.target import Target

Period = Literal["15m", "1h", "6h", "24h"]

_OVERVIEW_ROWS = 1000  # shared equally between the queues
_COUNTS = ("runnable", "held", "delayed", "running", "failed", "abandoned", "due_schedules")


class QueueRows(NamedTuple):
    total: Backlog
    rows: list[Backlog]
    hidden: int
    has_worker: bool


def _total(queue_name: str, is_paused: bool, rows: list[Backlog]) -> Backlog:
    counts = {field: sum(getattr(row, field) for row in rows) for field in _COUNTS}
    oldest = max(filter(None, (row.oldest_runnable_age for row in rows)), default=None)
    return Backlog(queue_name, "", is_paused, **counts, oldest_runnable_age=oldest, estimated=[])


def _queues(status: Status, names: dict[str, list[str]]) -> list[QueueRows]:
    """Every known name has a row, so that rows do not come and go with their jobs."""
    busy: dict[str, dict[str, Backlog]] = {queue_name: {} for queue_name in names}
    for row in status.backlog:
        busy.setdefault(row.queue_name, {})[row.name] = row
    paused = {Target.of(pause) for pause in status.pauses}
    served = {name for worker in status.workers if not worker.paused for name in worker.queue_names}
    room = max(5, _OVERVIEW_ROWS // max(1, len(busy)))

    def idle(queue_name: str, name: str | None) -> Backlog:
        is_paused = not paused.isdisjoint(Target(queue_name, name).covering_targets())
        return Backlog(queue_name, name or "", is_paused, 0, 0, 0, 0, 0, None)

    queues = []
    for queue_name, by_name in sorted(busy.items()):
        known = {*names.get(queue_name, ()), *by_name}
        rows = [by_name.get(name) or idle(queue_name, name) for name in sorted(known)]
        shown = sorted(rows, key=lambda row: (-row.held, -row.runnable, -row.failed))[:room]
        total = _total(queue_name, idle(queue_name, None).paused, rows)
        shown.sort(key=lambda row: row.name)
        queues.append(QueueRows(total, shown, len(rows) - len(shown), queue_name in served))
    return queues


def overview(store: Store, *, queue_name: str | None = None, last: Period = "15m") -> Context:
    status, names = store.get_status(queue_name), store.get_job_names()
    known = {
        target
        for queue in names
        for name in (*names[queue], None)
        for target in Target(queue, name).covering_targets()
    }
    return {
        "status": status,
        "pause_count": len(status.pauses) + sum(each.pauses for each in status.group_totals),
        "names": names,
        "total": _total("", False, status.backlog),
        "queues": _queues(status, {queue_name: names.get(queue_name, [])} if queue_name else names),
        "known": known | {Target()},
    }


def charts(store: Store, *, queue_name: str | None = None, last: Period = "15m") -> Context:
    points = store.get_activity(queue_name, last=last)
    history = store.get_pause_history(queue_name, limit=2000, of_groups="none")
    return {
        "charts": [_charts.throughput(points), _charts.backlog(points)],
        "bands": _charts.bands(points, history, store.get_pauses(queue_name, limit=0)),
        "names": {},
    }


PAGES: list[Page] = [overview, charts]
