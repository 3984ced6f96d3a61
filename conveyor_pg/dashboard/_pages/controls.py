"""Workers, limits, schedules and the history."""

from collections.abc import Iterable
from typing import TypeVar

from conveyor_pg import Store
from conveyor_pg.client.actions.limits import breaker_settings
from conveyor_pg.client.actions.pauses import find_holds
from conveyor_pg.dashboard._pages.common import PAGE_SIZE, Context, Page
from conveyor_pg.values.pauses import OfGroups
from conveyor_pg.values.target import Target

T = TypeVar("T")

_NAMES = ("queue_name", "job_name", "group", "name", "key", "queue_names", "id", "host")


def _containing(text: str, rows: Iterable[T]) -> list[T]:
    """The rows that have this text, in any letter case, in one of their names."""
    if not (wanted := text.casefold()):
        return list(rows)
    return [
        row
        for row in rows
        if any(wanted in str(getattr(row, field, None) or "").casefold() for field in _NAMES)
    ]


def workers(store: Store, *, containing: str = "") -> Context:
    return {"workers": _containing(containing, store.get_workers()), "most": 2 * PAGE_SIZE}


def limits(store: Store, *, containing: str = "") -> Context:
    breakers = sorted(store.get_breakers(), key=lambda b: b.state == "closed" and not b.open_groups)
    ramps = _containing(containing, store.get_ramps())
    return {
        "limits": _containing(containing, store.get_limits()),
        "breaker_settings": breaker_settings,
        "breakers": _containing(containing, breakers),
        "ramps": ramps,
        "holds": [find_holds(store, Target.of(ramp)) for ramp in ramps[:PAGE_SIZE]],
        "most": PAGE_SIZE,
    }


def schedules(store: Store, *, containing: str = "") -> Context:
    return {"schedules": _containing(containing, store.get_schedules()), "most": 2 * PAGE_SIZE}


def history(
    store: Store, *, queue_name: str | None = None, of_groups: OfGroups = "people", limit: int = 200
) -> Context:
    return {"changes": store.get_pause_history(queue_name, limit=limit, of_groups=of_groups)[::-1]}


PAGES: list[Page] = [workers, limits, schedules, history]
