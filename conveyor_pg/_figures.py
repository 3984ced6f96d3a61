"""Figures that are not exact, written so that they do not look it."""

from datetime import timedelta

from conveyor_pg._display import span

HOW_EXACT = (
    "Counts are exact. Times are rounded by up to 5%. Those marked ≈ also come from a random sample, "
    "as too many jobs finished together to time each one."
)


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
