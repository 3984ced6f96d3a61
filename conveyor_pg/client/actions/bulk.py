"""Changes to every job that a filter matches.

A call stops after `timeout`, so that no proxy gives up on it. Its result's `next` then says how far
it got, and the same call with that `next` goes on. Each reply counts the earlier calls' work too.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, Unpack

import msgspec

from conveyor_pg import _checks
from conveyor_pg._ops.search.bulk import STATES_FOR
from conveyor_pg.client.actions import Action, Reply, counted
from conveyor_pg.client.filters import FilterFields, Selection
from conveyor_pg.client.listing import newest_id
from conveyor_pg.client.store import Store
from conveyor_pg.errors import InvalidValue, SearchTimeout
from conveyor_pg.values.job import FINISHED
from conveyor_pg.values.search import BulkCount

_ON_RETRY = {
    "completed": "A completed job runs again from the start, so its work is done twice.",
    "cancelled": "A job that was cancelled before it was due keeps its time.",
}


class Tally(msgspec.Struct, frozen=True):
    """The result of a bulk action: a `BulkCount`'s figures, and how far the search has got."""

    count: int
    descendants: int
    running: int
    skipped: int
    is_complete: bool
    share_done: float
    next: str | None
    """Goes on from here. A dry run's starts the change, and spares the jobs that are added later."""

    @classmethod
    def of_whole(cls, count: BulkCount) -> Self:
        return cls(int(count), count.descendants, count.running, count.skipped, True, 1, None)


class _Position(NamedTuple):
    """How far a change has got through the ids, and what it has done on the way."""

    after: int
    through: int
    changed: int = 0
    descendants: int = 0
    running: int = 0
    skipped: int = 0
    millionths_done: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"[0-9]{1,19}(-[0-9]{1,19}){6}", text):
            raise InvalidValue(f"next must come from an earlier reply, not be {text!r:.60}")
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return "-".join(map(str, self))

    def plus(self, more: BulkCount, after: int, share_of_rest: float) -> "_Position":
        return _Position(
            after,
            self.through,
            self.changed + more,
            self.descendants + more.descendants,
            self.running + more.running,
            self.skipped + more.skipped,
            self.millionths_done + int((10**6 - self.millionths_done) * share_of_rest),
        )


class BulkAction(NamedTuple):
    """One kind of bulk change: the words that describe it, and the method that makes it."""

    verb: str
    does: str
    did: str
    effect: str
    why_skipped: str
    method: str  # of `Store`

    @property
    def states(self) -> tuple[Any, ...]:
        return tuple(STATES_FOR[self.verb])

    def as_action(self) -> Action:
        def action(
            store: Store,
            actor: str | None,
            *,
            timeout: str | float = "10s",
            next: str | None = None,
            dry_run: bool = False,
            **fields: Unpack[FilterFields],
        ) -> Reply:
            if fields.get("queue_name") is None:
                raise InvalidValue(f"give a queue_name, or {_checks.ALL!r} for every queue")
            chosen = removal_of(fields) if self is REMOVE else self
            return chosen._run(store, Selection.parse(fields), timeout, next, dry_run)

        action.__name__ = f"{self.verb}_jobs"
        return action

    def _run(
        self, store: Store, chosen: Selection, timeout: Any, next: str | None, dry_run: bool
    ) -> Reply:
        start = _Position(0, newest_id(store)) if next is None else _Position.parse(next)
        if self.verb == "retry" and chosen.states is None:
            # Only a job that is chosen by its id is retried after someone has cancelled it.
            by_id = "ids" in chosen.where
            chosen = chosen._replace(states=("failed", "cancelled") if by_id else ("failed",))
        change: Callable[..., BulkCount] = getattr(store, self.method)
        arguments = chosen.arguments | {"queue_name": chosen.queue_name or _checks.ALL}
        bounds = {"after": start.after, "through": start.through, "timeout": timeout}
        try:
            end = start.plus(change(**arguments, **bounds, dry_run=dry_run), start.through, 1)
        except SearchTimeout as stop:
            end = start.plus(stop.found, stop.after, stop.share_done)
        is_complete = end.after >= end.through
        following = str(start) if dry_run else None if is_complete else str(end)
        tally = Tally(*end[2:6], is_complete, end.millionths_done / 10**6, following)
        chosen = chosen._replace(states=chosen.states or self.states)
        return self.describe(chosen, tally, dry_run)

    def describe(self, chosen: Selection, tally: Tally, dry_run: bool) -> Reply:
        jobs = counted(tally.count)
        if tally.descendants:
            jobs += f" and {counted(tally.descendants, 'descendant')}"
            jobs += f", {tally.count + tally.descendants:,} in all"
        percent = f"{int(100 * tally.share_done)}%"
        if not dry_run:
            so_far = "" if tally.is_complete else f" so far, with {percent} of the search done"
            message = f"{self.did} {jobs}{so_far}."
        elif not tally.is_complete:
            message = f"This {self.does} at least {jobs}: the {chosen}. {self.effect}"
        elif tally.count:
            message = f"This {self.does} {jobs}: the {chosen}. {self.effect}"
        else:
            message = f"There is nothing to {self.verb} among the {chosen}."

        warnings = []
        if dry_run and not tally.is_complete:
            warnings.append(
                f"The count stopped after {percent} of the search. The change goes on to the end, "
                "so it may reach many more."
            )
        if dry_run and tally.count and self.verb == "retry":
            warnings += [
                text for state, text in _ON_RETRY.items() if state in (chosen.states or ())
            ]
        if tally.running:
            warnings.append(
                f"Running, so only asked to stop: {counted(tally.running)}. "
                "A handler that does not check may still finish."
            )
        if tally.skipped:
            warnings.append(f"Left alone: {counted(tally.skipped)}, {self.why_skipped}.")
        others = len(set(chosen.where.get("ids") or ())) - tally.count - tally.skipped
        if tally.is_complete and others > 0:
            warnings.append(
                f"Left alone: {counted(others)} of those chosen, gone or in another state."
            )
        return Reply(message, tally, tuple(warnings))


RETRY = BulkAction(
    "retry",
    "retries",
    "Retried",
    "Each gets all of its attempts again. Pauses and limits still apply.",
    "superseded by newer data, or with a result that a parent is using",
    "retry_jobs",
)
PROMOTE = BulkAction(
    "promote",
    "promotes",
    "Promoted",
    "Each is due at once. Pauses and limits still apply.",
    "waiting for a signal or for children",
    "promote_jobs",
)
CANCEL = BulkAction(
    "cancel",
    "cancels",
    "Cancelled",
    "They can be retried for as long as they are kept. Ordered jobs behind them go on.",
    "finished in the meantime",
    "cancel_jobs",
)
REMOVE = BulkAction(
    "remove",
    "removes",
    "Removed",
    "They are deleted for good. Ordered jobs behind them go on.",
    "needed by a parent",
    "remove_jobs",
)
BULK_ACTIONS = [RETRY, PROMOTE, CANCEL, REMOVE]

RETRY_AFRESH = RETRY._replace(effect=f"{RETRY.effect} Their steps and signals are forgotten.")
CLEAN = REMOVE._replace(
    why_skipped="in a flow that still has work, or with an open dedup_window", method="clean"
)
PURGE = REMOVE._replace(why_skipped="already started, or above a job that has", method="purge")


def removal_of(fields: Mapping[str, Any]) -> BulkAction:
    """Finished jobs that are chosen by a filter, and not one by one, are removed as `clean` does it."""
    states = Selection.parse(fields).states
    return CLEAN if states and set(states) <= set(FINISHED) and "ids" not in fields else REMOVE


def retry_failed(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    dry_run: bool = False,
) -> Reply:
    """For scripts: retries in one call, however long that takes. Its result is only the count."""
    count = store.retry_jobs(_checks.name("queue_name", queue_name), job_name, dry_run=dry_run)
    chosen = Selection(queue_name, ("failed",), job_name, {})
    return RETRY.describe(chosen, Tally.of_whole(count), dry_run)._replace(result=int(count))


ACTIONS: list[Action] = [*(each.as_action() for each in BULK_ACTIONS), retry_failed]
