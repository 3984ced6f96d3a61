"""A request's query or body, checked against the keyword arguments of the function that serves it."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, get_args, get_type_hints

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from conveyor_pg import InvalidValue
from conveyor_pg._checks import SPACES

_MAX_BODY_BYTES = 64 * 1024


@cache
def _arguments_type(function: Callable[..., object]) -> type[msgspec.Struct]:
    fields = [
        (p.name, p.annotation, msgspec.NODEFAULT if p.default is p.empty else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.kind is p.KEYWORD_ONLY
    ]
    # `**fields: Unpack[FilterFields]` gets only the keys that were given.
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.VAR_KEYWORD:
            keys = get_type_hints(get_args(p.annotation)[0])
            fields += [(key, kind, msgspec.UNSET) for key, kind in keys.items()]
    # A misspelt job_name must not turn into a pause of the whole queue.
    return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _given(arguments: msgspec.Struct) -> dict[str, Any]:
    return {
        key: value
        for key, value in msgspec.structs.asdict(arguments).items()
        if value is not msgspec.UNSET
    }


def from_query(
    function: Callable[..., object], request: Request, is_strict: bool = True
) -> dict[str, Any]:
    """A filter that is blank or "__all__" counts as left out.

    A page is not strict about unknown keys, since mail and chat programs add their own to links.
    """
    known = _arguments_type(function).__struct_fields__
    stripped = {key: value.strip(SPACES) for key, value in request.query_params.items()}
    given = {
        key: value
        for key, value in stripped.items()
        if value and (value != "__all__" or key == "text") and (is_strict or key in known)
    }
    try:
        return _given(msgspec.convert(given, _arguments_type(function), strict=False))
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
        return _given(msgspec.json.decode(body, type=_arguments_type(function), strict=False))
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InvalidValue(f"the body does not fit: {error}") from None
