"""What one attempt knows of its job's steps. Every `Steps` of that attempt shares it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from conveyor_pg._ops.steps import Stored
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.directives import Unrecoverable
from conveyor_pg.values.job import Job

MAX_STEPS = 10_000
MAX_CHILDREN = 100_000  # Each attempt loads them all.
MAX_BYTES = 16 * 1024 * 1024


class Journal:
    def __init__(self) -> None:
        self.stored: dict[tuple[str, str], Stored] = {}
        self.claim = 0  # 0 until the stored steps have been loaded
        self.loading: asyncio.Event | None = None  # set when the latest load ends
        self.schema = ""
        # When the worker last allowed a step to begin: without regard to pauses, and with it.
        self.checked_at = {False: 0.0, True: 0.0}
        self.must_yield = False
        self.has_work_left = False  # A step was turned away, so the job must not wait for others.
        self.under_way: set[str] = set()  # the steps that are running or being written
        self.suspending = asyncio.Lock()  # One branch at a time watches for the others to finish.
        self.suspension: Literal["wait", "yield"] | None = None
        self.children: dict[int, Job[Any]] | None = None  # the job's, by id, once a step needs them
        self._child_counts: dict[str, int] = {}
        self._used: dict[str, object] = {}
        self._sizes: dict[str, int] = {}  # of the steps that are stored, or about to be
        self._bytes = 0

    def use(self, name: str) -> None:
        """Refuses a name that this attempt has used. `setdefault` makes that safe across threads."""
        if self._used.setdefault(name, mine := object()) is not mine:
            raise InvalidValue(
                f"this job has already had a step named {name!r}, and a replay could not tell the "
                'two apart. In a loop, give each a name of its own, such as f"page-{number}"'
            )

    def release(self, name: str) -> None:
        """The step's function has raised, so the handler may try it again."""
        del self._used[name]
        self._bytes -= self._sizes.pop(name, 0)

    @contextmanager
    def working_on(self, name: str) -> Iterator[None]:
        self.under_way.add(name)
        try:
            yield
        finally:
            self.under_way.discard(name)

    def keep(self, step: Stored) -> None:
        self.stored[step.kind, step.name] = step
        # Signals have their own limit, which their sender is held to.
        self._count(step.name, 0 if step.kind == "signal" else len(step.result))
        if step.child_ids:
            self._child_counts[step.name] = len(step.child_ids)

    def reserve_children(self, name: str, count: int) -> None:
        if sum(self._child_counts.values()) + count > MAX_CHILDREN:
            raise Unrecoverable(
                f"a job's steps may have {MAX_CHILDREN:,} children, and {name!r} would pass that. "
                "Give its children children of their own"
            )
        self._child_counts[name] = count

    def reserve(self, name: str, size: int = 0) -> None:
        """Counts a step before it is written. No retry would help, so these errors are final."""
        if name not in self._sizes and len(self._sizes) >= MAX_STEPS:
            raise Unrecoverable(
                f"a job may have {MAX_STEPS:,} steps, and {name!r} would be one more. "
                "Hand the rest to children, or to a new job"
            )
        if self._bytes + size > MAX_BYTES:
            raise Unrecoverable(
                f"the results of a job's steps may come to 16 MiB, and {name!r} would take them to "
                f"{self._bytes + size:,} bytes. Store large values elsewhere, and return their keys"
            )
        self._count(name, size)

    def _count(self, name: str, size: int) -> None:
        earlier = self._sizes.setdefault(name, 0)
        if size > earlier:
            self._sizes[name] = size
            self._bytes += size - earlier
