"""The overview. Its time and its size are bounded, as every open page asks for it again and again."""

from conveyor_pg import Pause, Store
from conveyor_pg.client.actions.pauses import find_canaries, find_holds
from conveyor_pg.dashboard import _queue_table
from conveyor_pg.dashboard._pages.activity import PERIODS, Period
from conveyor_pg.dashboard._pages.common import Context, Page
from conveyor_pg.values.target import Target

_MOST_PAUSES = 20
_MOST_RAMPS = 10
_GROUP_PAUSES_OF_A_KIND = 5


def _is_known(pause: Pause, names: dict[str, list[str]]) -> bool:
    queues = [names[queue] for queue in names if pause.queue_name in (None, queue)]
    if pause.job_name is None:
        return pause.queue_name is None or bool(queues)
    return any(pause.job_name in of_queue for of_queue in queues)


def overview(
    store: Store,
    *,
    queue_name: str | None = None,
    last: Period = "15m",
    part: int = 1,
    pauses_part: int = 1,
) -> Context:
    status = store.get_status(queue_name, groups=_GROUP_PAUSES_OF_A_KIND, exact=False)
    names = store.get_job_names()
    latest = _queue_table.part_of(len(status.pauses), _MOST_PAUSES, pauses_part)
    in_view = {queue_name: names.get(queue_name, [])} if queue_name else names
    total = _queue_table.add_up(status.backlog)
    # A sample can miss a small group, whose own pause has an exact count.
    counted = [p.held for p in status.group_pauses if p.queue_name or not queue_name]
    pauses = status.pauses[::-1][latest.start : latest.stop][::-1]
    return {
        "status": status,
        "pauses": pauses,
        "canaries": find_canaries(store, [*pauses, *status.group_pauses]),
        "pauses_listed": latest,
        "pauses_size": _MOST_PAUSES,
        "pause_count": len(status.pauses) + sum(each.pauses for each in status.group_totals),
        "held": max(total.held, *counted, 0) if "held" in total.estimated else total.held,
        "total": total,
        "table": _queue_table.build(status, in_view, queue_name is not None, part),
        "unknown": [p for p in (*pauses, *status.group_pauses) if not _is_known(p, names)],
        "ramps": [
            (ramp, find_holds(store, Target.of(ramp))) for ramp in status.ramps[:_MOST_RAMPS]
        ],
        "periods": PERIODS,
    }


PAGES: list[Page] = [overview]
