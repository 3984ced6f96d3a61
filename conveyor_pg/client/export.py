"""Jobs as a file: JSON Lines, which is exact, or CSV, which a spreadsheet cannot misread."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from conveyor_pg.errors import ConveyorError
from conveyor_pg.values.job import Job

Format = Literal["jsonl", "csv"]

INCOMPLETE = "INCOMPLETE"
COLUMNS = (
    "id", "queue_name", "name", "state", "group", "priority", "attempt", "max_attempts",
    "created_at", "run_at", "started_at", "finished_at", "expires_at", "parent_id", "dedup_key",
    "error", "error_message", "data", "result", "progress", "meta",
)  # fmt: skip

_CHUNK_BYTES = 64 * 1024
_LONGEST_CELL = 32_000  # Excel holds 32,767 UTF-16 units, and spills the rest into other cells.
_EXACT_BELOW = 10**11  # A longer number is shown as 1E+11, and past 15 digits it is rounded.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Text that begins with a letter or a bracket stays text, unless it reads as a truth value or a date.
_STAYS_TEXT = re.compile(rf"(?!(true|false)\s*$|{_MONTH}[-/., ]*\d)([^\W\d_]|[{{\[])", re.I)
# A spreadsheet that expects another separator begins a new cell at each of these.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[ \"]*[=+@-])")


def export_jobs(jobs: Iterable[Job[Any]], format: Format) -> Iterator[bytes]:
    """The file, in chunks. If reading fails after the first, a last line says so before it raises."""
    is_csv = format == "csv"
    chunk = bytearray(codecs.BOM_UTF8 + _csv_line(COLUMNS) if is_csv else b"")
    count, has_begun = 0, False
    try:
        for job in jobs:
            chunk += _csv_line(_cells(job)) if is_csv else _json_line(job)
            count += 1
            if len(chunk) >= _CHUNK_BYTES or not has_begun:
                yield bytes(chunk)
                chunk, has_begun = bytearray(), True
    except ConveyorError as error:
        if has_begun:
            note = f"{INCOMPLETE}: this export stopped after {count:,} of its jobs: {error}"
            last = _csv_line([_as_text(note)]) if is_csv else _json({"error": note}) + b"\n"
            yield bytes(chunk + last)
        raise
    yield bytes(chunk)


_json = msgspec.json.Encoder().encode


def _json_line(job: Job[Any]) -> bytes:
    """Ids are strings, which no reader can round."""
    ids = {"id": str(job.id), "parent_id": job.parent_id and str(job.parent_id)}
    return _json(job.as_dict() | ids) + b"\n"


def _csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return line.getvalue().encode()


def _cells(job: Job[Any]) -> Iterator[object]:
    fields = job.as_dict() | {"meta": job.meta or None}
    for column in ("data", "result", "progress", "meta"):
        if fields[column] is not None:
            fields[column] = _json(fields[column]).decode()
    if job.errors:
        fields |= {"error": job.errors[-1].type, "error_message": job.errors[-1].message}
    for value in map(fields.get, COLUMNS):
        if isinstance(value, datetime):
            yield f"{value.astimezone(UTC).replace(tzinfo=None).isoformat(timespec='seconds')}Z"
        elif isinstance(value, int) and value < _EXACT_BELOW:
            yield value
        else:
            yield "" if value in (None, "") else _as_text(str(value))


def _as_text(text: str) -> str:
    """Puts an apostrophe before whatever a spreadsheet might run or convert."""
    cell = _INNER_FORMULA.sub("'", text[: _LONGEST_CELL + 1])
    if len(units := cell.encode("utf-16-le")) > 2 * _LONGEST_CELL:
        cell = units[: 2 * _LONGEST_CELL].decode("utf-16-le", "ignore")
        cell += f"… CUT: JSON Lines has all {len(text):,} characters"
    return cell if _STAYS_TEXT.match(cell) else f"'{cell}"
