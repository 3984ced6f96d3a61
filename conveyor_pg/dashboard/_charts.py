"""The geometry of the charts, which are SVG in a box of 100 by 100."""

import math
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from conveyor_pg import Activity, Pause, PauseChange
from conveyor_pg._display import count, short_time
from conveyor_pg.values.target import Target

_RATES = [("a second", 1), ("a minute", 60), ("an hour", 3600)]
_TIME_UNITS = [
    (timedelta(minutes=1), "minutes"),
    (timedelta(seconds=1), "seconds"),
    (timedelta(milliseconds=1), "ms"),
]
_PAUSES_NAMED = 5  # in one column's label
_LONGEST_LABEL = 90


class Column(NamedTuple):
    height: float
    part: float  # Of throughput, the failed top of that height. Of run times, the median.
    label: str


class Chart(NamedTuple):
    kind: str
    title: str
    summary: str
    top: float
    columns: list[Column]
    is_estimate: bool = False


class Band(NamedTuple):
    x: float
    width: float
    label: str


def _when(point: Activity) -> str:
    pattern = "%H:%M:%S" if point.length < timedelta(minutes=10) else "%b %d %H:%M"
    return f"{point.start.astimezone(UTC):{pattern}} UTC"


def _figure(field: str, *points: Activity) -> str:
    total = sum(getattr(point, field) for point in points)
    return count(total, any(field in point.estimated for point in points))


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
    unit, factor = next((u, f) for u, f in _RATES if peak * f >= 1 or not peak or f == 3600)
    top = _round_up(peak * factor)
    columns = [
        Column(
            100 * (p.completed + p.failed) * factor / s / top,
            max(100 * p.failed * factor / s / top, 1.5 * bool(p.failed)),  # a visible minimum
            f"{_when(p)}: {_figure('completed', p)} completed, {_figure('failed', p)} failed",
        )
        for p, s in zip(points, seconds, strict=True)
    ]
    summary = f"{_figure('completed', *points)} completed, {_figure('failed', *points)} failed"
    is_estimate = any({"completed", "failed"}.intersection(p.estimated) for p in points)
    return Chart("throughput", f"Jobs finished {unit}", summary, top, columns, is_estimate)


def backlog(points: list[Activity]) -> Chart:
    peak = max(points, key=lambda point: point.waiting)
    top = _round_up(peak.waiting)
    columns = [
        Column(100 * p.waiting / top, 0, f"{_when(p)}: {_figure('waiting', p)}") for p in points
    ]
    summary = f"{_figure('waiting', points[-1])} now, {_figure('waiting', peak)} at most"
    is_estimate = any("waiting" in point.estimated for point in points)
    return Chart("backlog", "Jobs waiting, held or not", summary, top, columns, is_estimate)


def run_times(points: list[Activity]) -> Chart:
    peak = max(filter(None, (point.run_p95 for point in points)), default=timedelta(0))
    size, unit = next(
        (size, unit) for size, unit in _TIME_UNITS if peak >= 2 * size or unit == "ms"
    )
    top = _round_up(peak / size)
    columns = [
        Column(
            100 * p.run_p95 / size / top,
            100 * p.run_median / size / top,
            f"{_when(p)}: median {short_time(p.run_median)}, p95 {short_time(p.run_p95)}",
        )
        if p.run_median and p.run_p95
        else Column(0, 0, f"{_when(p)}: no job ran")
        for p in points
    ]
    summary = f"p95 {short_time(peak)} at most" if peak else "no job ran"
    return Chart("run-times", f"Run time, in {unit}", summary, top, columns)


def shading(bands: list[Band]) -> list[Band]:
    """Bands that touch become one, so that there are few however many pauses there were."""
    merged: list[Band] = []
    for band in sorted(bands):
        if merged and band.x <= merged[-1].x + merged[-1].width:
            first = merged.pop()
            band = Band(first.x, max(first.width, band.x + band.width - first.x), "")
        merged.append(band)
    return merged


def pauses_by_column(bands: list[Band], columns: int) -> list[list[str]]:
    width, labels = 100 / columns, []
    for n in range(columns):
        found = [b.label for b in bands if b.x < (n + 1) * width and b.x + b.width > n * width]
        more = len(found) - _PAUSES_NAMED
        labels.append(found[:_PAUSES_NAMED] + [f"and {more:,} more"] * (more > 0))
    return labels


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

    def label(what: Pause | PauseChange) -> str:
        text = f"Paused: {Target.of(what)}" + (f" ({what.reason})" if what.reason else "")
        return text if len(text) <= _LONGEST_LABEL else f"{text[:_LONGEST_LABEL]}…"

    return [
        Band(x(start), max(x(end) - x(start), 0.3), label(what))
        for start, end, what in spans
        if end > left
    ]
