"""Jobs to add, checked and put in the form that the schema's `jobs_in` reads."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

from conveyor_pg import _checks, _payloads
from conveyor_pg._payloads.canonical import canonical
from conveyor_pg._payloads.round_trip import write_instance
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values import celery
from conveyor_pg.values.options import NewJob

MAX_BATCH_BYTES = 512 * 1024 * 1024  # half of what one message to the server can hold
# An iterator may never end, and each job that it makes takes several times its JSON in memory.
MAX_STREAM_JOBS = 1_000_000
MAX_STREAM_BYTES = 128 * 1024 * 1024
_CHUNK_BYTES = 4 * 1024 * 1024  # each chunk becomes one jsonb value, and those end at 256 MB
_RUN_BYTES = 200  # about what a run takes besides its payloads
_META_BYTES = 8192

check_priority = partial(_checks.integer, lowest=-(2**31), highest=2**31 - 1)


def _check_group(what: str, value: object) -> str:
    if not isinstance(value, str):
        error = _checks.wrong_type(what, "a string", value)
        is_id = isinstance(value, int | UUID) and not isinstance(value, bool)
        raise InvalidType(f"{error}. Convert it with str()") if is_id else error
    return _checks.name(what, value)


def _check_dedup_key(what: str, value: object) -> str | bool:
    if value == "":
        raise InvalidValue(f"{what} is empty")
    return True if value is True else _checks.text(what, value, 1000)


def _check_dedup_scope(what: str, value: object) -> object:
    if value not in ("name", "queue"):
        raise InvalidValue(f"{what} must be 'name' or 'queue', not {value!r:.80}")
    return value


def check_meta(what: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise _checks.wrong_type(what, "a mapping of strings to strings", value)
    checked = {
        _checks.text(f"a key of {what}", key, 255): _checks.text(
            f"{what}[{key!r}]", item, _META_BYTES
        )
        for key, item in value.items()
    }
    spaces = 2 * len(checked) - 1  # that jsonb writes between the keys and values
    if len(_encode(checked)) + spaces > _META_BYTES:
        raise InvalidValue(f"{what} is larger than the limit of 8 KiB")
    return checked


_OPTION_CHECKS: dict[str, Callable[[str, object], object]] = {
    "priority": check_priority,
    "delay": _checks.seconds,
    "run_at": _checks.moment,
    "max_attempts": partial(_checks.integer, lowest=1, highest=10**9),
    "backoff": _checks.seconds,
    "max_backoff": _checks.seconds,
    "timeout": partial(_checks.seconds, at_least=0.001),
    "max_stalls": partial(_checks.integer, lowest=1, highest=10**9),
    "group": _check_group,
    "ordered": _checks.flag,
    "skip_failed": _checks.flag,
    "dedup_key": _check_dedup_key,
    "dedup_scope": _check_dedup_scope,
    "dedup_window": _checks.seconds,
    "dedup_replace": _checks.flag,
    "meta": check_meta,
    "expires": partial(_checks.seconds, at_least=0.001),
    "expires_at": _checks.moment,
}
# Each pair says one thing in two ways, so either replaces a default of the other.
_OTHER_WAY = {
    "delay": "run_at",
    "run_at": "delay",
    "expires": "expires_at",
    "expires_at": "expires",
}


def check_options(
    options: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`defaults` have been through here already."""
    checked = {}
    for option, value in options.items():
        if option not in _OPTION_CHECKS:
            if option in celery.OPTIONS:
                raise InvalidType(
                    f"there is no job option {option!r}, which is Celery's: {celery.OPTIONS[option]}"
                )
            raise InvalidType(
                f"there is no job option {option!r}; there are {list(_OPTION_CHECKS)}"
            )
        if value is not None:
            checked[option] = _OPTION_CHECKS[option](option, value)
    if "delay" in checked and "run_at" in checked:
        raise InvalidValue("give delay or run_at, not both")
    if "expires" in checked and "expires_at" in checked:
        raise InvalidValue("give expires or expires_at, not both")
    if defaults:
        if "skip_failed" in defaults and checked.get("ordered") is False:
            checked.setdefault("skip_failed", False)
        for option, value in defaults.items():
            if _OTHER_WAY.get(option) not in checked:
                checked.setdefault(option, value)
        if "meta" in defaults and checked["meta"] is not defaults["meta"]:
            checked["meta"] = check_meta("meta", defaults["meta"] | checked["meta"])
    return checked


class Run(msgspec.Struct, omit_defaults=True, gc=False):
    """Consecutive jobs that differ only in their data and group, as in run-length encoding."""

    name: str
    data: list[msgspec.Raw]
    priority: int = 0
    delay: float | None = None
    run_at: datetime | None = None
    max_attempts: int | None = None
    backoff: float | None = None
    max_backoff: float | None = None
    timeout: float | None = None
    max_stalls: int | None = None
    groups: list[str | None] | None = None  # each job's, if any has one
    ordered: bool = False
    skip_failed: bool = False
    dedup_key: Any = None
    dedup_scope: str | None = None
    dedup_window: float | None = None
    dedup_replace: bool = False
    meta: dict[str, str] | None = None
    queue_name: str | None = None
    parent: int | None = None  # the position of an earlier job, from 1
    on_child_failure: str | None = None
    expires: float | None = None
    expires_at: datetime | None = None  # In a flow it may have both, and the earlier counts.


def _check_time_to_start(run: Run) -> None:
    """A deadline that has merely come near is no mistake, so a delay is not compared with one."""
    if run.expires_at and run.run_at and run.expires_at <= run.run_at:
        raise InvalidValue(
            f"it could never start: expires_at, {run.expires_at}, is not after run_at, {run.run_at}"
        )
    wait = (run.run_at - datetime.now(UTC)).total_seconds() if run.run_at else run.delay
    if run.expires and wait and run.expires <= wait:
        raise InvalidValue(
            f"it could never start: it is due in {wait:g} s, but expires in {run.expires:g} s. "
            "Both count from the add, so give it a longer expires"
        )


_encode = msgspec.json.Encoder().encode


def _copy(options: Mapping[str, Any]) -> dict[str, Any]:
    """A generator may change its options, or their meta, before it yields them again."""
    meta = options.get("meta")
    return dict(options) if meta is None else {**options, "meta": dict(meta)}


def _differ(options: Mapping[str, Any], equal: Mapping[str, Any]) -> bool:
    """To Python, True equals 1, and the two 01:30s of the night that clocks go back are equal."""
    for option, value in options.items():
        other = equal[option]
        if value is not other and (
            type(value) is not type(other)
            or (isinstance(value, datetime) and value.fold != other.fold)
        ):
            return True
    return False


def _differ_only_in_group(new: NewJob, place: dict[str, Any] | None, last: tuple[Any, ...]) -> bool:
    """It gives `last` this job's group, so that a series with that group compares equal at once."""
    options, kept = new.options, last[1]
    if "group" in options:
        kept["group"] = options["group"]
    else:
        kept.pop("group", None)
    if (new.name, options, place, new._origin) != last:
        return False
    return len(kept) == ("group" in kept) or not _differ(options, kept)


def is_stream(jobs: Iterable[object]) -> bool:
    return not isinstance(jobs, list | tuple)


def stream_too_long() -> InvalidValue:
    return InvalidValue(
        "a call reads at most 1,000,000 jobs, or 128 MiB, from an iterator or a file. Split it; "
        "with connection=, the parts can share one transaction"
    )


class JobEncoder:
    def __init__(self, defaults: Mapping[str, Any], meta: Mapping[str, str] | None = None) -> None:
        """`meta` is from middleware, has been checked, and goes under each job's own."""
        self._defaults, self._meta = defaults, meta
        self.runs: list[Run] = []
        self.data: list[Any] = []  # each job's, as it was given
        self.has_keys = False
        self.has_stream = False
        self._cuts = [0]  # where each chunk's runs begin
        self._size = self._chunk_size = 0
        self._last: tuple[Any, ...] | None = None  # what the open run was made from
        self._run: Run
        self._default_group: str | None = None  # of the open run
        self.group: str | None = None  # of the last job

    def append(self, new: NewJob, place: dict[str, Any] | None = None) -> None:
        """`place` is a job's position in a flow, with its parent's group and expiry."""
        origin, options, last = new._origin, new.options, self._last
        if origin is None:
            data = _payloads.encode("data", new.data, write_instance)
        else:
            data = origin.encode(new.data)
        if self._chunk_size > _CHUNK_BYTES:
            self._size += self._chunk_size
            self._cuts.append(len(self.runs))
            self._chunk_size, last = 0, None
        if (new.name, options, place, origin) != last or (options and _differ(options, last[1])):
            if last is None or not _differ_only_in_group(new, place, last):
                self._open_run(new, data, place)
            if "group" in options or self._default_group or self.group or self._run.ordered:
                self._set_group(options.get("group"))
        run = self._run
        run.data.append(msgspec.Raw(data))
        if run.groups is not None:
            run.groups.append(self.group)
            self._chunk_size += len(self.group or "") + 4
        self.data.append(new.data)
        self._chunk_size += len(data) + 1
        size = self._size + self._chunk_size
        if self.has_stream and (size > MAX_STREAM_BYTES or len(self.data) > MAX_STREAM_JOBS):
            raise stream_too_long()
        if size > MAX_BATCH_BYTES:
            raise InvalidValue(
                "the batch passes the limit of 512 MiB here. Split it; with connection=, "
                "the parts can share one transaction"
            )

    def _defaults_for(self, new: NewJob, is_in_flow: bool) -> Mapping[str, Any]:
        own = new._origin and new._origin.queue_defaults
        if not own or own is self._defaults:
            return self._defaults
        if is_in_flow:
            return {key: value for key, value in own.items() if not key.startswith("dedup_")}
        return check_options(own, self._defaults)

    def _set_group(self, given: object) -> None:
        run = self._run
        self.group = self._default_group if given is None else _check_group("group", given)
        if self.group is not None:
            if run.groups is None:
                run.groups = [None] * len(run.data)
        elif run.ordered:
            raise InvalidValue(
                "ordered=True needs a group to be ordered in: give group=, or ordered=False"
            )

    def _open_run(self, new: NewJob, data: bytes, place: dict[str, Any] | None) -> None:
        defaults = self._defaults_for(new, place is not None)
        options = check_options(new.options, defaults)
        if place:
            for option in options.keys() & place.keys() & {"expires", "expires_at"}:
                options[option] = min(options[option], place[option])
            options = place | options
        options.pop("group", None)
        self._default_group = (place and place["group"]) or defaults.get("group")
        run = Run(_checks.name("the job's name", new.name), [], **options)
        if run.skip_failed and not run.ordered:
            raise InvalidValue("skip_failed=True needs ordered=True, and a group")
        if run.expires or run.expires_at:
            _check_time_to_start(run)
        if self._meta:
            run.meta = {**self._meta, **(run.meta or {})}
        if run.dedup_key is True:
            run.dedup_key = hashlib.sha256(canonical(run.name, new.data, data)).hexdigest()
        if run.dedup_key is not None:
            self.has_keys = True
            run.dedup_scope = run.dedup_scope or "name"
            if run.dedup_replace and run.dedup_window is not None:
                raise InvalidValue("give dedup_window or dedup_replace, not both")
        elif new.options.get("dedup_window") is not None or new.options.get("dedup_replace"):
            raise InvalidValue("dedup_window and dedup_replace need a dedup_key")
        elif new.options.get("dedup_scope") is not None:
            raise InvalidValue("dedup_scope needs a dedup_key")
        else:
            run.dedup_scope, run.dedup_window, run.dedup_replace = None, None, False
        self.runs.append(run)
        self._run = run
        self._last = None if run.dedup_key else (new.name, _copy(new.options), place, new._origin)
        self._chunk_size += _RUN_BYTES + (len(_encode(run.meta)) if run.meta else 0)

    @property
    def size(self) -> int:
        return self._size + self._chunk_size

    @property
    def is_chunked(self) -> bool:
        return len(self._cuts) > 1

    def as_simple_job(self, queue_name: str) -> dict[str, str | None] | None:
        """The arguments of the function insert_job, if this is one job that has no other options."""
        run = self._run
        if len(self.data) > 1 or run != Run(
            run.name, run.data, run.priority,
            max_attempts=run.max_attempts, groups=run.groups, ordered=run.ordered, meta=run.meta,
        ):  # fmt: skip
            return None
        return {
            "queue": queue_name,
            "name": run.name,
            "data": str(run.data[0], "utf-8"),
            "priority": str(run.priority),
            "max_attempts": str(run.max_attempts) if run.max_attempts else None,
            "meta": None if run.meta is None else _encode(run.meta).decode(),
            "group": self.group,
            "ordered": "t" if run.ordered else "f",
        }

    def _chunks(self) -> Iterator[bytes]:
        for start, end in zip(self._cuts, [*self._cuts[1:], None], strict=True):
            yield _encode(self.runs[start:end])

    def encode(self) -> str:
        return (b"\n".join(self._chunks()) if self.is_chunked else _encode(self.runs)).decode()
