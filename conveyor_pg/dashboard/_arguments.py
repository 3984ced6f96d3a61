"""A request's query or body, checked against the keyword arguments of the function that serves it."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from conveyor_pg import InvalidValue
from conveyor_pg.values.job import parse_state

_MAX_BODY_BYTES = 64 * 1024


@cache
def _arguments_type(function: Callable[..., object]) -> type[msgspec.Struct]:
    fields = [
        (p.name, p.annotation, msgspec.NODEFAULT if p.default is p.empty else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.kind is p.KEYWORD_ONLY
    ]
    # A misspelt job_name must not turn into a pause of the whole queue.
    return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def from_query(function: Callable[..., object], request: Request) -> dict[str, Any]:
    """A filter that is blank or "__all__" counts as left out."""
    given = {
        key: parse_state(value) if key == "state" else value
        for key, value in request.query_params.items()
        if value not in ("", "__all__")
    }
    try:
        return msgspec.structs.asdict(
            msgspec.convert(given, _arguments_type(function), strict=False)
        )
    except msgspec.ValidationError as error:
        raise InvalidValue(f"the query does not fit: {error}") from None


async def from_body(function: Callable[..., object], request: Request) -> dict[str, Any]:
    if request.query_params:
        raise InvalidValue("a change takes its arguments in the body, not in the query")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY_BYTES:
            raise HTTPException(413, "The body is larger than the limit of 64 KiB.")
    try:
        return msgspec.structs.asdict(
            msgspec.json.decode(body, type=_arguments_type(function), strict=False)
        )
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InvalidValue(f"the body does not fit: {error}") from None
