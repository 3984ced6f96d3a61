"""Checks of arguments, made before any SQL so that a refusal leaves a transaction usable.

Each takes the argument's name for its message, and returns the value in the form to store.
"""

import re
import reprlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from conveyor_pg.errors import InvalidType, InvalidValue

ALL = "__all__"
MAX_NAME_BYTES = 255
MAX_SECONDS = 36525 * 86400

# The domain `label` in the schema holds SQL writers to the same rules.
SPACES = " \t\r\n\N{NO-BREAK SPACE}"
_LIKE_ALL = frozenset({ALL, "_all_", "__all", "all__", "__all_", "_all__", "*", "%"})

_UNITS = {
    spelling: seconds
    for spellings, seconds in {
        "us usec usecs microsecond microseconds": 0.000001,
        "ms msec msecs millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER}) *([a-z]+)")
_TERMS = re.compile(rf"(?:in +|@ *)?(?:{_NUMBER} *[a-z]+,? *)*")
# "1 day 02:30:00" is how PostgreSQL prints an interval, and "1 2:30:00" is its sql_standard style.
_CLOCK = re.compile(r"(?:^([0-9]+) +|^|(?<= ))([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)$")
_ISO_DURATION = re.compile(rf"p((?:{_NUMBER}[wd])*)(?:t((?:{_NUMBER}[hms])+))?")
_CAPITAL_M = re.compile(r"^[^HhTt]*[0-9] *M(?![A-Za-z])")  # After hours, it can only be minutes.
_NAMED_ZONE = re.compile(r"(.*[0-9]) *([A-Za-z][A-Za-z0-9_/+-]*)")


def wrong_type(what: str, expected: str, value: object) -> InvalidType:
    return InvalidType(
        f"{what} must be {expected}, not {type(value).__name__}: {reprlib.repr(value)}"
    )


def text(what: str, value: object, max_bytes: int) -> str:
    if not isinstance(value, str):
        raise wrong_type(what, "a string", value)
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise InvalidValue(f"{what} holds a lone surrogate: {reprlib.repr(value)}") from None
    if size > max_bytes:
        raise InvalidValue(f"{what} is {size:,} bytes long; the limit is {max_bytes:,} bytes")
    if "\0" in value:
        raise InvalidValue(f"{what} holds a NUL, which PostgreSQL cannot store")
    return str.__str__(value)  # a plain str, also for an Enum that derives from str


def name(what: str, value: object) -> str:
    """The name of a queue, a job or a hold."""
    checked = text(what, value, MAX_NAME_BYTES)
    trimmed = checked.strip(SPACES)
    if not trimmed:
        raise InvalidValue(f"{what} is empty: a name is 1 to {MAX_NAME_BYTES} bytes")
    if trimmed != checked:
        raise InvalidValue(f"{what} {checked!r} has stray spaces: write {trimmed!r}")
    if checked.lower() in _LIKE_ALL:
        raise InvalidValue(f"{what} cannot be {checked!r}: {ALL!r} and its like are reserved")
    return checked


def target(what: str, value: object) -> str:
    """A name in a pause, where None and the marker both mean all of them."""
    if value is None or value == ALL:
        return ALL
    if isinstance(value, str) and value.strip(SPACES).lower() in {"", *_LIKE_ALL}:
        problem = "matches nothing" if value.strip(SPACES) else "is empty"
        raise InvalidValue(f"{what} {value!r} {problem}: for all, leave it out or write {ALL!r}")
    return name(what, value)


def integer(what: str, value: object, lowest: int, highest: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise wrong_type(what, "an integer", value)
    if not lowest <= value <= highest:
        shown = f"{value:,}" if value.bit_length() < 128 else "a number that large"
        raise InvalidValue(f"{what} must be from {lowest:,} to {highest:,}, not {shown}")
    return int(value)


def job_id(value: object, what: str = "job_id") -> int:
    return integer(what, value, 0, 2**63 - 1)


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(what, "True or False", value)
    return value


def seconds(what: str, value: object, at_least: float = 0) -> float:
    """A duration: a timedelta, a number of seconds, or text such as "1h 30m"."""
    if isinstance(value, timedelta):
        amount = value.total_seconds()
    elif isinstance(value, str):
        amount = _parse_duration(what, value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    else:
        raise wrong_type(what, "a timedelta, a number of seconds, or text such as '90s'", value)
    if not at_least <= amount <= MAX_SECONDS:
        raise InvalidValue(
            f"{what} must be from {at_least:g} seconds to 100 years, not {reprlib.repr(value)}"
        )
    return float(amount)


def optional_seconds(what: str, value: object, at_least: float = 0) -> float | None:
    return None if value is None else seconds(what, value, at_least)


def _parse_duration(what: str, value: str) -> float:
    spelt = " ".join(value.lower().split()) if len(value) <= 100 else ""
    if re.fullmatch(_NUMBER, spelt):
        return float(spelt)
    if iso := _ISO_DURATION.fullmatch(spelt):
        spelt = iso[1] + (iso[2] or "")
    spelt = _CLOCK.sub(lambda clock: "{}d {}h {}m {}s".format(*clock.groups("0")), spelt)
    terms = _TERM.findall(spelt)
    if not (terms and _TERMS.fullmatch(spelt) and all(unit in _UNITS for _, unit in terms)):
        raise InvalidValue(
            f"{what} {reprlib.repr(value)} is not a duration: write it like '90s', '1h 30m', "
            "'01:30:00' or 'in 5 minutes'; the units are ms, s, m, h, d and w"
        )
    if _CAPITAL_M.match(value):
        raise InvalidValue(
            f"{what} {value!r} is ambiguous, as M may mean months: "
            "write minutes as 'm', and a month as days, such as '30d'"
        )
    return sum(float(number) * _UNITS[unit] for number, unit in terms)


def parse_moment(what: str, value: str) -> datetime:
    """ISO 8601, or as in PostgreSQL, with UTC or the full name of a zone in place of the offset."""
    local, zone = value.strip(), None
    if (named := _NAMED_ZONE.fullmatch(local[:100])) and ":" in named[1]:
        local, zone = named.groups()
    try:
        parsed = datetime.fromisoformat(re.sub(" +(?=[+-])", "", local.upper()))
    except ValueError:
        raise InvalidValue(
            f"{what} {reprlib.repr(value)} is not a time: write it like '2030-01-31 09:00:00+01'"
        ) from None
    if zone is None:
        return parsed
    if parsed.tzinfo is None and zone.upper() in ("Z", "UTC", "GMT"):
        return parsed.replace(tzinfo=UTC)
    with suppress(KeyError, ValueError, OSError):
        if parsed.tzinfo is None and "/" in zone:
            parsed = parsed.replace(tzinfo=ZoneInfo(zone))
            if parsed.utcoffset() == parsed.replace(fold=1).utcoffset():  # No clock changes then.
                return parsed
    raise InvalidValue(
        f"{what} {reprlib.repr(value)} is ambiguous in the zone {zone!r}: "
        "give an offset in its place, such as +01:00"
    )


def moment(what: str, value: object) -> datetime:
    if not isinstance(value, datetime):
        raise wrong_type(what, "a datetime", value)
    if value.utcoffset() is None:
        raise InvalidValue(f"{what} has no time zone: {value}. Give it one, such as datetime.UTC")
    if not 1900 < value.year < 8999:
        raise InvalidValue(f"{what} must be in the years 1901 to 8998, not {value}")
    return value.astimezone(UTC)
