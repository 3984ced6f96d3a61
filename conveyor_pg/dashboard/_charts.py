"""The geometry of the charts, which are SVG in a box of 100 by 100."""

import math
from datetime import UTC, datetime
from typing import NamedTuple

from conveyor_pg import Activity, Pause, PauseChange
from conveyor_pg.values.target import Target


class Column(NamedTuple):
    height: float
    failed: float  # the top part of that height
    label: str


class Chart(NamedTuple):
    kind: str
    title: str
    summary: str
    top: float
    columns: list[Column]


class Band(NamedTuple):
    x: float
    width: float
    label: str


def _round_up(peak: float) -> float:
    """The top of the axis: a round number whose half, which is also labelled, is round too."""
    unit = 10 ** math.floor(math.log10(max(peak, 1)))
    if unit == 1:
        return max(2, 2 * math.ceil(peak / 2))
    return float(next(unit * step for step in (1.2, 1.6, 2, 3, 4, 6, 8, 10) if unit * step >= peak))


def throughput(points: list[Activity]) -> Chart:
    now = datetime.now(UTC)
    seconds = [point.length.total_seconds() for point in points]
    # The last step is still under way. Its first moments would make too noisy a rate.
    seconds[-1] = min(max((now - points[-1].start).total_seconds(), seconds[-1] / 4), seconds[-1])
    peak = max((p.completed + p.failed) / s for p, s in zip(points, seconds, strict=True))
    unit, factor = ("second", 1) if peak >= 1 or not peak else ("minute", 60)
    top = _round_up(peak * factor)
    columns = [
        Column(
            100 * (p.completed + p.failed) * factor / s / top,
            max(100 * p.failed * factor / s / top, 1.5 * bool(p.failed)),  # a visible minimum
            f"{p.start.astimezone(UTC):%H:%M:%S} UTC: {p.completed:,} completed, {p.failed:,} failed",
        )
        for p, s in zip(points, seconds, strict=True)
    ]
    completed, failed = sum(p.completed for p in points), sum(p.failed for p in points)
    summary = f"{completed:,} completed, {failed:,} failed"
    return Chart("throughput", f"Jobs finished a {unit}", summary, top, columns)


def backlog(points: list[Activity]) -> Chart:
    peak = max(point.waiting for point in points)
    top = _round_up(peak)
    columns = [
        Column(100 * p.waiting / top, 0, f"{p.start.astimezone(UTC):%H:%M:%S} UTC: {p.waiting:,}")
        for p in points
    ]
    summary = f"{points[-1].waiting:,} now, {peak:,} at most"
    return Chart("backlog", "Jobs waiting, held or not", summary, top, columns)


def bands(points: list[Activity], history: list[PauseChange], in_force: list[Pause]) -> list[Band]:
    """A shaded band for each pause that overlaps the chart."""
    left, right = points[0].start, points[-1].start + points[-1].length
    spans: list[tuple[datetime, datetime, Pause | PauseChange]] = []
    began: dict[object, tuple[datetime, PauseChange]] = {}
    for change in history:
        key = (Target.of(change), change.hold)
        if change.worker_id is not None:
            continue
        if change.action in ("paused", "changed"):
            began[key] = (began.get(key, (change.happened_at,))[0], change)
        elif change.action in ("resumed", "expired"):
            start, what = began.pop(key, (left, change))
            spans.append((start, change.happened_at, what))
    for pause in in_force:
        began.pop((Target.of(pause), pause.hold), None)
        spans.append((pause.paused_at, right, pause))
    # The remaining pauses expired while no worker was running to record it.
    spans += [(start, what.expires_at or right, what) for start, what in began.values()]

    def x(moment: datetime) -> float:
        return 100 * min(max((moment - left) / (right - left), 0), 1)

    return [
        Band(
            x(start),
            max(x(end) - x(start), 0.3),
            f"Paused: {Target.of(what)}" + (f" ({what.reason})" if what.reason else ""),
        )
        for start, end, what in spans
        if end > left
    ]
