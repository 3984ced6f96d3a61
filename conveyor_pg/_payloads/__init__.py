"""Values as JSON. What jsonb, msgspec or pydantic would alter silently is refused."""

import math
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

from conveyor_pg._payloads.classes import (
    ARRAYS,
    SCALARS,
    counterparts,
    is_model,
    layout_of,
    unwrapped,
)
from conveyor_pg._payloads.size import (
    MAX_BYTES,
    MAX_DEPTH,
    NeedsCloserLook,
    TooLarge,
    check_plain,
    measure,
)
from conveyor_pg._payloads.text import LongNumber
from conveyor_pg.errors import InvalidType, InvalidValue

AS_TEXT = (date, time, timedelta, UUID, Decimal)

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_TOO_DEEP = f"is more than {MAX_DEPTH} levels deep, or contains itself"

Writer = Callable[[Any, int], bytes]
"""Takes an instance of a class with fields, and how deep it lies, and returns its JSON."""


class Unstorable(Exception):
    """A value cannot be stored. Each container that it passes on the way up adds its key to `path`."""

    def __init__(self, kind: type[Exception], problem: str) -> None:
        self.kind, self.problem = kind, problem
        self.path: list[object] = []

    def about(self, what: str) -> Exception:
        where = "".join(f"[{step!r:.40}]" for step in self.path[::-1][:6])
        return self.kind(f"{what}{where} {self.problem}")


def write_whole(value: object, depth: int) -> bytes:
    """`write`, refusing what would lose a part. It is for values that are read as plain JSON."""
    encoded = write(value, depth)
    _refuse_losses(_decode(encoded), value)
    return encoded


def encode(what: str, value: object, writer: Writer = write_whole, is_typed: bool = False) -> bytes:
    """`value` as JSON that jsonb will store and give back unchanged.

    `writer` gets each instance in it or, if `is_typed`, all of it unless it is plain JSON.
    """
    encoded = _encode_plain(value, 0)
    if encoded is None:
        try:
            least_size(what, value)
            encoded = writer(value, 0) if is_typed else _encode(_storable(value, 0, writer))
        except Unstorable as error:
            raise error.about(what) from None
    if len(encoded) > MAX_BYTES:
        raise too_large(what)
    return encoded


def _encode_plain(value: object, depth: int) -> bytes | None:
    """The quick way, for plain JSON. None when `value` needs a closer look."""
    try:
        check_plain(value, depth)
        encoded = _encode(value)
    except (NeedsCloserLook, TypeError, ValueError, RecursionError):
        return None
    return encoded if encoded.find(b"\\") < 0 or encoded.find(b"\\u0000") < 0 else None


def least_size(what: str, value: object) -> int:
    """The fewest bytes that its JSON can take. It refuses a value that is past a limit."""
    try:
        return MAX_BYTES - measure((value,), MAX_BYTES, 0, {})
    except TooLarge:
        raise too_large(what) from None
    except RecursionError:
        raise InvalidValue(f"{what} {_TOO_DEEP}") from None
    except TypeError as error:
        raise InvalidType(f"{what} cannot be written as JSON: {error}") from None


def too_large(what: str) -> InvalidValue:
    return InvalidValue(
        f"{what} is larger than the limit of 16 MiB of JSON. Store it elsewhere and pass a reference"
    )


def write(value: object, depth: int, by_alias: bool = True) -> bytes:
    """The JSON of a value whose declared types bring its sets, bytes and keys back."""
    try:
        hook = _dump_by_alias if by_alias else _dump_by_name
        plain = msgspec.to_builtins(value, str_keys=True, enc_hook=hook)
    except RecursionError:
        raise Unstorable(InvalidValue, _TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise Unstorable(InvalidType, f"cannot be written as JSON: {error}") from None
    return _encode_plain(plain, depth) or _encode(_storable(plain, depth, write))


def _storable(value: Any, depth: int, writer: Writer) -> object:
    if layout_of(type(value)):
        return msgspec.Raw(writer(value, depth))
    if isinstance(value, Enum):
        return _storable(value.value, depth, writer)
    if isinstance(value, str):
        return _storable_text(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if value.bit_length() > 14_000:
            raise Unstorable(InvalidValue, "is an integer of more than 4,200 digits")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise Unstorable(InvalidValue, f"is {value} (NaN or infinity), which JSON cannot hold")
        if isinstance(value, LongNumber):
            return msgspec.Raw(value.digits)
        # jsonb would give back 1e16 as an integer, but it keeps a written ".0".
        return msgspec.Raw(f"{value:.1f}") if abs(value) >= 1e16 else float(value)
    if isinstance(value, dict | list | tuple):
        return _storable_container(value, depth + 1, writer)
    if isinstance(value, AS_TEXT):
        _refuse_inexact_time(value)
        return msgspec.Raw(write(value, depth))
    raise Unstorable(
        InvalidType,
        f"is of type {type(value).__name__}, which JSON cannot hold. Convert it, or declare its "
        "type: in a task's annotations, or in a dataclass that the handler takes as Job[...]",
    )


def _storable_text(value: str) -> str:
    if "\0" in value:
        raise Unstorable(InvalidValue, "holds a NUL character, which PostgreSQL cannot store")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise Unstorable(InvalidValue, "holds a lone surrogate, which PostgreSQL cannot store")
    return str.__str__(value)


def _storable_container(value: Any, depth: int, writer: Writer) -> object:
    if depth > MAX_DEPTH:
        raise Unstorable(InvalidValue, _TOO_DEEP)
    is_object = isinstance(value, dict)
    items: dict[Any, object] = {}
    for key, item in value.items() if is_object else enumerate(value):
        if is_object and not isinstance(key, str):
            raise Unstorable(InvalidType, f"has the key {key!r:.40}, but JSON keys are strings")
        try:
            items[_storable_text(key) if isinstance(key, str) else key] = _storable(
                item, depth, writer
            )
        except Unstorable as error:
            error.path.append(key)
            raise
    return items if is_object else list(items.values())


def _refuse_inexact_time(value: object) -> None:
    if not isinstance(value, datetime | time):
        return
    offset = value.utcoffset()
    if offset is None and (value.tzinfo or value.fold):
        raise Unstorable(InvalidValue, "has a zone or a fold but no UTC offset, so text loses it")
    if offset and offset % timedelta(minutes=1):
        raise Unstorable(InvalidValue, "has seconds in its UTC offset. Convert it to UTC")


def _dump(value: Any, by_alias: bool) -> object:
    """Converts what msgspec cannot write: a model, or a subclass of a scalar, such as SafeString."""
    if isinstance(value, str | int | float):
        return _decode(_encode(_storable(value, 0, write)))
    if not is_model(type(value)):
        raise TypeError(f"it holds a {type(value).__name__}")
    _refuse_what_pydantic_masks([value.model_dump()])
    return value.model_dump(mode="json", by_alias=by_alias, round_trip=True)


_dump_by_alias = partial(_dump, by_alias=True)
_dump_by_name = partial(_dump, by_alias=False)


def _refuse_what_pydantic_masks(values: Any) -> None:
    for value in values:
        if isinstance(value, float):
            if not math.isfinite(value):
                _storable(value, 0, write)
        elif type(value) in SCALARS:
            pass
        elif isinstance(value, dict):
            _refuse_what_pydantic_masks(value.values())
        elif isinstance(value, ARRAYS):
            _refuse_what_pydantic_masks(value)
        elif hasattr(value, "get_secret_value"):
            raise ValueError("pydantic would replace its secret field with asterisks")


def _refuse_losses(plain: Any, value: Any) -> None:
    """Raises if `plain`, the JSON that was written for `value`, lacks a key, a field or a zone."""
    value = unwrapped(value)
    if type(plain) is not dict and type(plain) is not list:
        return _refuse_inexact_time(value)
    if isinstance(value, dict) and len(plain) < len(value) > len(set(map(str, value))):
        raise Unstorable(InvalidValue, "has two keys that are the same as text")
    if (layout := layout_of(type(value))) and len(plain) < len(layout.stored):
        for base in filter(is_model, type(value).__mro__[1:-2]):  # all but BaseModel and object
            if (inherited := layout_of(base)) and len(plain) == len(inherited.stored):
                raise Unstorable(
                    InvalidType,
                    f"is a {type(value).__name__}, but pydantic would write only the fields of "
                    f"{base.__name__}. Declare the subclass, or use SerializeAsAny",
                )
    items = plain.items() if type(plain) is dict else enumerate(plain)
    for (key, item), part in zip(items, counterparts(plain, value, was_read=False), strict=True):
        if type(part) not in SCALARS:
            try:
                _refuse_losses(item, part)
            except Unstorable as error:
                error.path.append(key)
                raise
    return None


def readable(text: str, limit: int) -> str:
    """The text with escapes for what PostgreSQL cannot store, and its middle cut if over `limit`."""
    if len(text) > limit:
        text = (
            f"{text[: limit // 2]}[... {len(text) - limit:,} characters ...]{text[-limit // 2 :]}"
        )
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
