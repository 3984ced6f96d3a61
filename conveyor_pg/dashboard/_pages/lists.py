"""Lists of jobs, their totals, and failures by cause."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack

from conveyor_pg import InvalidType, InvalidValue, Job, SearchTimeout, Store
from conveyor_pg.client.actions.bulk import BULK_ACTIONS
from conveyor_pg.client.filters import FilterFields, Selection, parse_states
from conveyor_pg.client.listing import preview_payloads
from conveyor_pg.dashboard._pages.common import PAGE_SIZE, QUICK, Context, Page, held_ids
from conveyor_pg.values.job import STATES

# In seconds: how long a page searches at first, and how long once it is asked to go on.
FIRST_TRY, LONGER_TRY = 2.0, 10.0
PREVIEW_LENGTH = 160
MOST_CAUSES = 100


class Search(NamedTuple):
    found: Any
    stop: SearchTimeout | None = None
    is_slow: bool = False


def _search(read: Callable[..., Any], chosen: Selection, longer: bool, **options: Any) -> Search:
    arguments = {key: value for key, value in chosen.arguments.items() if value is not None}
    began_at = time.monotonic()
    try:
        found = read(**arguments, **options, timeout=LONGER_TRY if longer else FIRST_TRY)
    except SearchTimeout as stop:
        return Search(stop.found, stop, is_slow=True)
    return Search(found, is_slow=time.monotonic() - began_at > QUICK)


def _parse(fields: Mapping[str, Any]) -> tuple[Selection | None, Context]:
    """A slip in the filter is shown beside the form, so that what was typed is not lost."""
    states = parse_states(fields["state"]) if "state" in fields else ()
    filters = {**fields, "state": ",".join(states)} if states else dict(fields)
    context: Context = {
        "filters": filters,
        "chosen_states": states,
        "states": STATES,
        "mistake": None,
    }
    try:
        return Selection.parse(fields), context
    except (InvalidType, InvalidValue) as error:
        return None, context | {"mistake": str(error), "search": Search([])}


def _job_with_id(store: Store, text: str) -> list[Job[Any]]:
    number = re.fullmatch(r"(?:#|job )?([0-9]{1,19})", text, re.IGNORECASE)
    if number is None or int(number[1]) >= 2**63:
        return []
    return store.get_jobs(ids=[int(number[1])], brief=True)


def jobs(
    store: Store, *, after: int | None = None, longer: bool = False, **fields: Unpack[FilterFields]
) -> Context:
    chosen, context = _parse(fields)
    if chosen is None:
        return context
    search = _search(store.get_jobs, chosen, longer, after=after, limit=PAGE_SIZE + 1, brief=True)
    if not (chosen.where or search.stop):  # These are read from an index, so the server was busy.
        search = search._replace(is_slow=False)
    shown = search.found[:PAGE_SIZE]
    by_id = _job_with_id(store, fields.get("text") or "") if after is None else []
    return context | {
        "search": search,
        "jobs": shown,
        "by_id": by_id,
        "has_more": len(search.found) > PAGE_SIZE,
        "previews": preview_payloads(store, [*by_id, *shown], PREVIEW_LENGTH + 1),
        "preview_length": PREVIEW_LENGTH,
        "held_ids": held_ids(store, [*by_id, *shown]),
        "bulk_actions": BULK_ACTIONS,
    }


def total(
    store: Store,
    *,
    after: int | None = None,
    counted: int = 0,
    share_done: float = 0,
    **fields: Unpack[FilterFields],
) -> Context:
    """The count is apart from its list, which would otherwise have to wait for it."""
    search = _search(store.count_jobs, Selection.parse(fields), after is not None, after=after)
    return {
        "filters": fields,
        "search": search,
        "counted": counted + search.found,
        "share_done": share_done + (1 - share_done) * search.stop.share_done if search.stop else 1,
    }


def failures(
    store: Store, *, after: int | None = None, longer: bool = False, **fields: Unpack[FilterFields]
) -> Context:
    fields.pop("state", None)
    chosen, context = _parse(fields)
    if chosen is None:
        return context
    search = _search(store.get_failures, chosen, longer, after=after)
    return context | {"search": search, "causes": search.found[:MOST_CAUSES]}


PAGES: list[Page] = [jobs, total, failures]
