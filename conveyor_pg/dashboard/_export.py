"""Downloading the jobs that match a filter."""

from datetime import UTC, datetime
from itertools import chain
from typing import Unpack

from starlette.responses import StreamingResponse

from conveyor_pg import Store
from conveyor_pg.client.export import Format, export_jobs
from conveyor_pg.client.filters import FilterFields, Selection
from conveyor_pg.client.listing import read_all

_MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}


def export(
    store: Store, *, format: Format = "jsonl", **fields: Unpack[FilterFields]
) -> StreamingResponse:
    chunks = export_jobs(read_all(store, Selection.parse(fields)), format)
    # An error in the first chunk can still be a refusal. A later one breaks the connection.
    first = next(chunks)
    name = f"jobs-{datetime.now(UTC):%Y%m%d-%H%M%S}.{format}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(chain([first], chunks), 200, headers, _MEDIA_TYPES[format])
