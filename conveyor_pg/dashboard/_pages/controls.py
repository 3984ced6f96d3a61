"""Workers, limits, schedules and the history."""

from conveyor_pg import Store
from conveyor_pg.client.actions.limits import breaker_settings
from conveyor_pg.dashboard._pages.common import Context, Page
from conveyor_pg.values.pauses import OfGroups


def workers(store: Store) -> Context:
    return {"workers": store.get_workers()}


def limits(store: Store) -> Context:
    return {
        "limits": store.get_limits(),
        "pauses": store.get_pauses(limit=100),
        "breaker_settings": breaker_settings,
        "breakers": store.get_breakers(),
        "ramps": store.get_ramps(),
    }


def schedules(store: Store) -> Context:
    return {"schedules": store.get_schedules()}


def history(
    store: Store, *, queue_name: str | None = None, of_groups: OfGroups = "people", limit: int = 200
) -> Context:
    return {"changes": store.get_pause_history(queue_name, limit=limit, of_groups=of_groups)[::-1]}


PAGES: list[Page] = [workers, limits, schedules, history]
