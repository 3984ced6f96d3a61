"""Going through the jobs that match a filter, by id, in statements that each take a moment.

There are two ways to find them: walk the primary key, or sort the ids from a narrower index. Which
is cheaper depends on counts that statistics cannot be trusted for. So a scan tries both in turn,
each time with ten times the effort, until the index has given all that it holds.
"""

import time
from datetime import datetime, timedelta
from typing import Any

import msgspec

from conveyor_pg import _checks
from conveyor_pg._ops import Op, T, statement
from conveyor_pg._ops.search.patterns import pattern_for
from conveyor_pg.errors import SearchTimeout
from conveyor_pg.values.options import Duration
from conveyor_pg.values.search import JobFilter

PATIENCE = 0.1  # seconds for one statement
FIRST_EFFORT, LAST_EFFORT = 500, 500_000  # entries of an index
MOST_CANDIDATES = 100_000  # ids in memory


class Scan:
    """It covers the jobs that exist when it begins, so it ends however fast others are added."""

    def __init__(
        self,
        chosen: JobFilter,
        after: int | None,
        oldest_first: bool,
        timeout: Duration | None,
        through: int | None = None,
    ) -> None:
        self._chosen = chosen
        self._after = None if after is None else _checks.job_id(after, "after")
        self._through = None if through is None else _checks.job_id(through, "through")
        self._step = 1 if _checks.flag("oldest_first", oldest_first) else -1
        self._timeout = _checks.optional_seconds("timeout", timeout)
        self._began_at = time.monotonic()
        self.filter = ""
        self._first, self._next, self._last = 0, 0, 0
        self._effort, self._walk_to = FIRST_EFFORT, 0
        self._candidates: list[int] = []
        self._has_every_candidate = False
        self.is_done = False

    @property
    def share_done(self) -> float:
        if self.is_done:
            return 1.0
        return abs(self._next - self._first) / (abs(self._last - self._first) + 1)

    @property
    def is_out_of_time(self) -> bool:
        """It is false until the scan has got some way, so that one which goes on must end."""
        has_advanced = self._next != self._first
        return (
            has_advanced
            and self._timeout is not None
            and time.monotonic() - self._began_at >= self._timeout
        )

    def whole(self, found: T) -> T:
        """Returns what was found if the scan is done. Otherwise that is only a part, so it raises."""
        if self.is_done:
            return found
        after = self._next - self._step
        raise SearchTimeout(
            f"after {self._timeout:g} s, the search had covered {int(100 * self.share_done)}% "
            f"of the jobs, as far as id {after}: narrow the filter, or give a longer timeout",
            found,
            after,
            self.share_done,
        )

    def take(self, wanted: int) -> Op[list[int]]:
        """Up to `wanted` more matches. There may be none, though the scan is not done."""
        if not self.filter:
            yield from self._begin()
        elif not self._candidates and self._is_past(self._walk_to):
            yield from self._ask_an_index()
        if self.is_done:
            return []
        some = self._candidates[: max(wanted, 2000)]
        end = some[-1] if some else self._walk_to
        [(found, stopped_at)] = yield statement(
            "search/scan_jobs",
            filter=self.filter,
            candidates=as_array(some) if some else None,
            start=some[0] if some else self._next,
            end=end,
            wanted=wanted,
            patience=PATIENCE,
        )
        self._next = stopped_at if stopped_at is not None else end + self._step
        if len(found) == wanted:
            self._next = found[-1] + self._step
        del self._candidates[: sum(map(self._is_past, some))]
        is_exhausted = self._has_every_candidate and not self._candidates
        self.is_done = is_exhausted or self._is_past(self._last)
        return list(found)

    def _is_past(self, job_id: int) -> bool:
        return (self._next - job_id) * self._step > 0

    def _begin(self) -> Op[None]:
        self.filter = yield from encode_filter(self._chosen)
        if self._chosen.ids is None:
            yield from self._ask_an_index(is_first=True)
            return
        ids = sorted(self._chosen.ids, reverse=self._step < 0)
        if self._after is not None:
            ids = [each for each in ids if (each - self._after) * self._step > 0]
        if self._through is not None:
            ids = [each for each in ids if (self._through - each) * self._step >= 0]
        self._candidates, self._has_every_candidate, self.is_done = ids, True, not ids
        if ids:
            self._first, self._next, self._last = ids[0], ids[0], ids[-1]

    def _ask_an_index(self, is_first: bool = False) -> Op[None]:
        [(lowest, highest, ids)] = yield statement(
            "search/find_candidates",
            filter=self.filter,
            after=self._after if is_first else self._next - self._step,
            through=self._through if is_first else self._last,
            step=self._step,
            effort=self._effort,
            most=MOST_CANDIDATES,
        )
        if ids == [] or lowest is None or lowest > highest:
            self.is_done = True
            return
        if is_first:
            self._first, self._last = (lowest, highest)[:: self._step]
            self._next = self._first
        if ids is not None:
            self._candidates, self._has_every_candidate = list(ids), len(ids) < MOST_CANDIDATES
            self._walk_to = ids[-1]
        elif self._effort < LAST_EFFORT:
            self._effort *= 10
            self._walk_to = self._next + self._step * min(
                self._effort, abs(self._last - self._next)
            )
        else:
            self._walk_to = self._last


def encode_filter(chosen: JobFilter) -> Op[str]:
    """The filter as `job_matches` takes it. Its ages are fixed here, so they do not slide during a scan."""
    parts: dict[str, Any] = chosen._replace(ids=None)._asdict()
    for key, value in parts.items():
        if isinstance(value, timedelta):
            [(now,)] = yield statement("search/get_time")
            parts[key] = now - value.total_seconds()
        elif isinstance(value, datetime):
            parts[key] = value.timestamp()
    parts["data"] = chosen.data and msgspec.Raw(chosen.data)
    parts["text"] = chosen.text and pattern_for(chosen.text)
    return msgspec.json.encode({k: v for k, v in parts.items() if v is not None}).decode()


def as_array(ids: list[int]) -> str:
    """An array's text, which is many times quicker to send than a list."""
    return f"{{{','.join(map(str, ids))}}}"
