"""A look at jobs whose payloads may be too large to read."""

from typing import NamedTuple

from conveyor_pg._ops import Op, statement

_LARGEST_TO_OPEN = 2 * 1024 * 1024


class Preview(NamedTuple):
    data: str | None
    """The start of the payload's JSON, or None if that is large."""
    most_bytes: int
    """The whole job is no larger than this."""


def get_previews(ids: list[int], length: int) -> Op[dict[int, Preview]]:
    """A `length` of 0 reads no payload."""
    largest = _LARGEST_TO_OPEN if length else -1
    rows = yield statement("jobs/get_previews", ids=ids, length=length, largest=largest)
    return {job_id: Preview(data, most_bytes) for job_id, data, most_bytes in rows}
