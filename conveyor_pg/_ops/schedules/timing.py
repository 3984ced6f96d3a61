"""When a schedule ticks: intervals, and cron expressions and time zones as people write them."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache, partial
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from conveyor_pg import _checks
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.options import Duration

_NICKNAMES = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_DAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
# The values and the names of each field, from the last to the first, which is optional.
_FIELDS = [
    (range(7), _DAYS),
    (range(1, 13), _MONTHS),
    (range(1, 32), ""),
    (range(24), ""),
    (range(60), ""),
    (range(60), ""),
]
_OFFSET = re.compile(r"(?:UTC|GMT)? *([+-])([01]?[0-9]|2[0-3])(?::?([0-5][0-9]))?", re.IGNORECASE)


class Timing(NamedTuple):
    """A cron expression in a time zone, or else an interval."""

    cron: str | None
    tz: str | None
    every: timedelta | None

    def next_tick(self, anchor: datetime, after: datetime) -> datetime | None:
        """Intervals are counted from `anchor`, so that ticks do not drift."""
        anchor, after = anchor.astimezone(UTC), after.astimezone(UTC)
        if self.cron is not None:
            return next_cron_tick(self.cron, self.tz or "UTC", after)
        if not self.every:
            raise InvalidValue("its interval is zero")
        if anchor > after:
            return anchor
        return anchor + ((after - anchor) // self.every + 1) * self.every


def cron(expression: str, tz: str | tzinfo) -> Timing:
    return Timing(_checks.text("expression", expression, 500), str(_zone(_zone_name(tz))), None)


def every(interval: Duration) -> Timing:
    seconds = _checks.seconds("interval", interval, at_least=0.01)
    return Timing(None, None, timedelta(seconds=seconds))


@lru_cache(maxsize=256)  # Many schedules tend to share a timing, and so to fall due together.
def next_cron_tick(expression: str, tz: str, after: datetime) -> datetime | None:
    try:
        ticks = CronSim(_plain_cron(expression), after.astimezone(_zone(tz)))
    except CronSimError as error:
        raise InvalidValue(f"{expression!r} is not a cron expression: {error}") from None
    # When the clocks go back, an hour repeats, and cronsim can offer a time that has already
    # passed. Comparing in UTC skips those.
    return next((tick for local in ticks if (tick := local.astimezone(UTC)) > after), None)


def _plain_cron(expression: str) -> str:
    """The same expression in the forms that cronsim reads."""
    spelt = re.sub(r"\s*([,-])\s*", r"\1", expression.strip().upper())
    fields = _NICKNAMES.get(spelt, spelt).split()
    for place, (values, names) in zip(reversed(range(len(fields))), _FIELDS, strict=False):
        field = re.sub(r"[A-Z]{3,}", partial(_number, names, values), fields[place])
        terms = ["*"] if field == "?" else [_unwrap(term, values) for term in field.split(",")]
        fields[place] = ",".join(terms)
    return " ".join(fields)


def _number(names: str, values: range, word: re.Match[str]) -> str:
    """The number of a day or a month, from three or more of its first letters."""
    numbered = zip(names.split(), values, strict=False)
    return next((str(value) for name, value in numbered if name.startswith(word[0])), word[0])


def _unwrap(term: str, values: range) -> str:
    """Lists the values of a range that wraps around, such as Saturday to Sunday, or 22-2."""
    if not (match := re.fullmatch(r"([0-9]+)-([0-9]+)(?:/([1-9][0-9]*))?", term)):
        return term
    first, last, step = int(match[1]), int(match[2]), int(match[3] or 1)
    highest = 7 if len(values) == 7 else values[-1]  # Sunday is both 0 and 7.
    if not values.start <= last < first <= highest:
        return term
    around = [*range(first, values.stop), *range(values.start, last + 1)]
    return ",".join(map(str, around[::step]))


def _zone_name(tz: str | tzinfo) -> str:
    if isinstance(tz, str):
        return _checks.text("tz", tz, 100)
    if not isinstance(tz, tzinfo):
        raise _checks.wrong_type("tz", "a time zone or its name, such as 'Europe/Paris'", tz)
    if name := getattr(tz, "key", None) or getattr(tz, "zone", None):  # zoneinfo's, or pytz's
        return str(name)
    if (offset := tz.utcoffset(None)) is None:
        raise InvalidValue(f"the time zone {tz!r} has no name: give one, such as 'Europe/Paris'")
    return str(timezone(offset))


@lru_cache(maxsize=1024)
def _zone(name: str) -> tzinfo:
    """The zone of that name in any case, or a fixed offset. Its `str` is the name to store."""
    spelt = name.strip()
    if spelt.upper() in ("UTC", "Z"):
        return UTC
    if known := _zone_names().get(spelt.lower().replace(" ", "_")):
        return ZoneInfo(known)
    if match := _OFFSET.fullmatch(spelt):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    raise InvalidValue(f"{name!r} is not a time zone: write it like 'Europe/Paris' or 'UTC+05:30'")


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}
