"""Values as people read them, in a terminal or a browser."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

HOW_EXACT = (
    "Counts are exact. Times are rounded by up to 5%. Those marked ≈ also come from a random sample, "
    "as too many jobs finished together to time each one."
)

# Persian, Indic scripts and emoji need these. After an ASCII character, they could only hide there.
_JOINERS_AND_MARKS = "\u200c\u200d\u200e\u200f"


def printable(text: str, *, keep_lines: bool = False, literal: Callable[[str], str] = ascii) -> str:
    """Escapes whatever could move a cursor, reverse text or hide in it, as `literal` writes it."""
    if text.isprintable():
        return text
    return "".join(
        char
        if char.isprintable()
        or unicodedata.category(char) == "Zs"
        or (char in _JOINERS_AND_MARKS and before.isprintable() and not before.isascii())
        or (keep_lines and char in "\n\t")
        else literal(char)[1:-1]
        for before, char in zip(" " + text, text, strict=False)
    )


def quoted(text: str) -> str:
    """As `repr`, but it leaves alone whatever `printable` does."""
    quote = repr(text)[0]
    return quote + printable(text.replace("\\", "\\\\").replace(quote, "\\" + quote)) + quote


def either(words: Sequence[str]) -> str:
    """Such as "waiting, delayed or active"."""
    return " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def with_spans(detail: str) -> str:
    """The history stores a duration as seconds. This writes "over 3000 s" as "over 50m"."""
    return re.sub(
        r"(?<= )([0-9]{1,10}(?:\.[0-9]+)?) s\b",
        lambda found: exact_span(timedelta(seconds=float(found[1]))),
        detail,
    )


def exact_span(length: timedelta) -> str:
    """A setting, which must not be rounded: "1h 30m 5s", "1.5s"."""
    minutes, rest = divmod(length, timedelta(minutes=1))
    units = {"d": minutes // 1440, "h": minutes // 60 % 24, "m": minutes % 60}
    seconds = f"{rest.total_seconds():f}".rstrip("0").rstrip(".")
    parts = [f"{number}{unit}" for unit, number in units.items() if number]
    return " ".join(parts if parts and not rest else [*parts, f"{seconds}s"])


def span(length: timedelta) -> str:
    """The two largest units: "3d 4h", "5m 10s"."""
    if timedelta(0) < length < timedelta(seconds=1):
        return f"{length // timedelta(milliseconds=1)}ms"
    seconds = max(0, round(length.total_seconds()))
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        if seconds >= size or parts:
            parts.append(f"{seconds // size}{unit}")
            seconds %= size
    return " ".join(part for part in parts[:2] if part[0] != "0") or "0s"


def count(number: int, is_estimate: bool = False) -> str:
    """An estimate keeps three digits: "≈540k"."""
    if not is_estimate:
        return f"{number:,}"
    rounded = float(f"{number:.3g}")
    size, suffix = (1e6, "M") if rounded >= 1e6 else (1e3, "k") if rounded >= 1e3 else (1, "")
    return f"≈{rounded / size:g}{suffix}"


def short_time(length: timedelta, is_estimate: bool = False) -> str:
    """Two digits, or the two largest units from a minute up: "1.2s", "340ms", "5m 10s"."""
    seconds = float(f"{length.total_seconds():.2g}")
    text = f"{seconds:g}s" if 1 <= seconds < 60 else span(timedelta(seconds=seconds))
    return f"≈{text}" if is_estimate else text
