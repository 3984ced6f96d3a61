"""The busiest groups, or those that someone looks for, with their pauses and limits."""

import time
from contextlib import suppress

from conveyor_pg import InvalidValue, Pause, Store
from conveyor_pg.client.actions.pauses import find_canaries
from conveyor_pg.dashboard._pages.common import QUICK, Context, Page

_MOST_GROUPS = 30
_MOST_PAUSES = 15


def groups(store: Store, *, queue_name: str | None = None, containing: str = "") -> Context:
    began_at = time.monotonic()
    found = store.get_groups(queue_name, containing=containing, limit=_MOST_GROUPS + 1)
    is_slow = time.monotonic() - began_at > QUICK
    shown = found[:_MOST_GROUPS]
    # A group may have a pause or a limit and no job, so its name is looked up as well.
    wanted = dict.fromkeys(filter(None, [containing, *(g.group for g in shown if g.paused)]))
    pauses: list[Pause] = []
    for group in wanted:
        if len(pauses) <= _MOST_PAUSES:
            with suppress(InvalidValue):  # The text that is looked for need not be a valid name.
                pauses += [p for p in store.get_pauses(queue_name, group=group) if p.group]
    if not containing:
        pauses += [p for p in store.get_pauses(queue_name, limit=_MOST_PAUSES + 1) if p.group]
    pauses = list(dict.fromkeys(pauses))
    limits = [
        limit
        for limit in store.get_group_limits()
        if queue_name in (None, limit.queue_name)
        and (limit.group is None or containing.lower() in limit.group.lower())
    ]
    return {
        "groups": shown,
        "is_slow": is_slow,
        "has_more": len(found) > len(shown),
        "pauses": pauses[:_MOST_PAUSES],
        "has_more_pauses": len(pauses) > _MOST_PAUSES,
        "canaries": find_canaries(store, pauses[:_MOST_PAUSES]),
        "own_limits": {(limit.queue_name, limit.group): limit for limit in limits},
        "limits": limits[:_MOST_GROUPS],
        "limit_count": len(limits),
    }


PAGES: list[Page] = [groups]
