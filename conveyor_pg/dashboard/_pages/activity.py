"""The charts, and the report of run times."""

from typing import Literal, get_args

from conveyor_pg import Store
from conveyor_pg._display import HOW_EXACT
from conveyor_pg.dashboard import _charts
from conveyor_pg.dashboard._pages.common import Context, Page

Period = Literal["15m", "1h", "6h", "24h", "7d", "30d"]
PERIODS = get_args(Period)

_POINTS = {"7d": 56}  # so that each is three hours
_MOST_NAMES = 100


def charts(store: Store, *, queue_name: str | None = None, last: Period = "15m") -> Context:
    points = store.get_activity(queue_name, last=last, points=_POINTS.get(last, 60), exact=False)
    history = store.get_pause_history(queue_name, limit=2000, of_groups="none")
    bands = _charts.bands(points, history, store.get_pauses(queue_name, limit=0))
    return {
        "charts": [_charts.throughput(points), _charts.backlog(points), _charts.run_times(points)],
        "shading": _charts.shading(bands),
        "edges": sorted({round(band.x, 1) for band in bands}),
        "pauses": _charts.pauses_by_column(bands, len(points)),
    }


def run_times(
    store: Store,
    *,
    queue_name: str | None = None,
    job_name: str | None = None,
    last: Period = "24h",
) -> Context:
    rows = store.get_run_times(queue_name, job_name, last=last, limit=_MOST_NAMES)
    return {"rows": rows, "periods": PERIODS, "how_exact": HOW_EXACT}


PAGES: list[Page] = [charts, run_times]
