"""Values as people read them, in a terminal or a browser."""

import unicodedata
from collections.abc import Callable
from datetime import timedelta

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
