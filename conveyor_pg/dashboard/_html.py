"""Rendering. Whatever a user wrote is escaped, and its control characters are spelt out."""

import json
import re
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import jinja2
from markupsafe import Markup

from conveyor_pg._display import count, exact_span, printable, short_time, span, utc, with_spans
from conveyor_pg.values.target import Target

_LONGEST_JSON = 20_000
_LONGEST_WORD = 24


def _finalize(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value, keep_lines=True)
    return "" if value is None else value


def _breakable(name: str) -> Markup:
    """A long name may wrap after a dot, a slash or an underscore, as it would after a hyphen."""
    name = printable(name, keep_lines=True)
    parts = re.split(r"(?<=[._/])(?=[^._/])", name) if len(name) > _LONGEST_WORD else [name]
    return Markup("<wbr>").join(parts)


def _moment(value: datetime) -> Markup:
    """How long ago or ahead, with the exact time on hover."""
    ago = timedelta(seconds=round((datetime.now(UTC) - value).total_seconds()))
    text = f"in {span(-ago)}" if ago < timedelta(0) else f"{span(ago)} ago"
    return Markup('<time datetime="{}" title="{}">{}</time>').format(
        value.isoformat(), utc(value), text
    )


def _clock(value: datetime, zone: str | None) -> str:
    """The time on a wall in that zone, or in UTC if this machine does not know the zone."""
    try:
        return f"{value.astimezone(ZoneInfo(zone) if zone else UTC):%a %Y-%m-%d %H:%M:%S %Z}"
    except (ZoneInfoNotFoundError, ValueError):
        return utc(value)


def _pretty(value: object) -> str:
    text = ""
    for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        if len(text := text + piece) > _LONGEST_JSON:
            return f"{text[:_LONGEST_JSON]}\n… cut here: the JSON link has all of it"
    return text


def _compact(number: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"


def _page_url(page: str, **query: object) -> str:
    """The URL is relative, so that it works under any mount and behind any proxy."""
    given = urlencode({key: value for key, value in query.items() if value is not None})
    return f"./{page}?{given}" if given else f"./{page}"


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("conveyor_pg.dashboard"),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals |= {"page_url": _page_url, "Target": Target}
_environment.filters |= {
    "number": "{:,}".format,
    "count": count,
    "short_time": short_time,
    "compact": _compact,
    "span": span,
    "exact_span": exact_span,
    "breakable": _breakable,
    "clock": _clock,
    "moment": _moment,
    "utc": utc,
    "with_spans": with_spans,
    "pretty": _pretty,
}


def render(page: str, context: dict[str, Any]) -> str:
    return _environment.get_template(f"{page}.html").render(
        context, page=page, now=datetime.now(UTC)
    )
