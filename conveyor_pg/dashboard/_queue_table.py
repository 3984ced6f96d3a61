"""The overview's table of queues and names. It has few rows at any size, and the most urgent come first."""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

from conveyor_pg import Backlog, Status, WorkerInfo

_MOST_ROWS = 80
_MOST_QUEUES = 40
_COUNTS = ("runnable", "held", "delayed", "running", "failed", "abandoned", "due_schedules")


class Row(NamedTuple):
    counts: Backlog
    has_worker: bool
    """Whether some worker that is not paused takes the name, or any name of the queue."""
    untaken: int
    """The runnable jobs that no such worker takes."""


class QueueRows(NamedTuple):
    total: Row
    rows: list[Row]
    hidden: int


class Table(NamedTuple):
    queues: list[QueueRows]
    untaken: list[Backlog]
    """Every name with runnable jobs that no worker takes, shown or not."""
    listed: range
    """Which of the queues are on this page or, in one queue's view, which of its names."""
    out_of: int
    page_size: int


def add_up(rows: list[Backlog], queue_name: str = "", is_paused: bool = False) -> Backlog:
    counts = {field: sum(getattr(row, field) for row in rows) for field in _COUNTS}
    oldest = max(filter(None, (row.oldest_runnable_age for row in rows)), default=None)
    estimated = sorted({field for row in rows for field in row.estimated})
    return Backlog(
        queue_name, "", is_paused, **counts, oldest_runnable_age=oldest, estimated=estimated
    )


def _urgency(row: Row) -> tuple[int, ...]:
    jobs = row.counts
    return -jobs.abandoned, -row.untaken, -jobs.held, -jobs.runnable, -jobs.failed, -jobs.running


def _taken_names(workers: list[WorkerInfo]) -> dict[str, set[str | None]]:
    """By queue. None stands for every name."""
    taken: dict[str, set[str | None]] = {}
    for worker in workers:
        if not worker.paused:
            for queue_name, names in worker.job_names_by_queue.items():
                taken.setdefault(queue_name, set()).update([None] if names is None else names)
    return taken


def _all_rows(status: Status, names: dict[str, list[str]]) -> list[QueueRows]:
    """Every known name has a row, so that rows do not come and go with their jobs."""
    busy: dict[str, dict[str, Backlog]] = defaultdict(dict, {queue: {} for queue in names})
    for counts in status.backlog:
        busy[counts.queue_name][counts.name] = counts
    paused = {(pause.queue_name, pause.job_name) for pause in status.pauses}
    taken = _taken_names(status.workers)

    def is_paused(queue_name: str, name: str | None = None) -> bool:
        return not paused.isdisjoint(product((queue_name, None), (name, None)))

    queues = []
    for queue_name, by_name in sorted(busy.items()):
        rows = []
        for name in sorted({*names.get(queue_name, ()), *by_name}):
            counts = by_name.get(name) or Backlog(
                queue_name, name, is_paused(queue_name, name), 0, 0, 0, 0, 0, None
            )
            has_worker = not taken.get(queue_name, set()).isdisjoint((None, name))
            rows.append(Row(counts, has_worker, 0 if has_worker else counts.runnable))
        counts = add_up(list(by_name.values()), queue_name, is_paused(queue_name))
        total = Row(counts, queue_name in taken, sum(row.untaken for row in rows))
        queues.append(QueueRows(total, sorted(rows, key=_urgency), 0))
    return sorted(queues, key=lambda queue: _urgency(queue.total))


def part_of(total: int, size: int, number: int) -> range:
    start = size * max(0, min(number - 1, (total - 1) // size))
    return range(start, min(start + size, total))


def _cut(queue: QueueRows, listed: range) -> QueueRows:
    shown = sorted(queue.rows[listed.start : listed.stop], key=lambda row: row.counts.name)
    return QueueRows(queue.total, shown, len(queue.rows) - len(shown))


def build(status: Status, names: dict[str, list[str]], is_one_queue: bool, page: int) -> Table:
    queues = _all_rows(status, names)
    untaken = [row.counts for queue in queues for row in queue.rows if row.untaken]
    untaken.sort(key=lambda counts: -counts.runnable)
    if is_one_queue:
        total = len(queues[0].rows)
        listed = part_of(total, _MOST_ROWS, page)
        return Table([_cut(queues[0], listed)], untaken, listed, total, _MOST_ROWS)
    listed = part_of(len(queues), _MOST_QUEUES, page)
    # The queues with few names go first, so that the rest can share the rows that those leave.
    chosen = sorted(queues[listed.start : listed.stop], key=lambda queue: len(queue.rows))
    room, shown = _MOST_ROWS - len(chosen), list[QueueRows]()
    for queue in chosen:
        shown.append(_cut(queue, range(room // (len(chosen) - len(shown)))))
        room -= len(shown[-1].rows)
    shown.sort(key=lambda queue: queue.total.counts.queue_name)
    return Table(shown, untaken, listed, len(queues), _MOST_QUEUES)
