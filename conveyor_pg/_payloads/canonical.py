"""One spelling for equal payloads, whichever process wrote them."""

from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

import msgspec

from conveyor_pg._payloads.classes import counterparts, unwrapped

_encode = msgspec.json.Encoder(order="sorted").encode
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


def canonical(name: str, data: object, encoded: bytes) -> bytes:
    """What `dedup_key=True` is made from, given the JSON of `data`. Keys are stored, so keep it as is."""
    return _encode([name, _normalized(msgspec.json.decode(encoded), data)])


def _normalized(plain: Any, value: Any) -> Any:
    """The one spelling of `plain`, the JSON of `value`. Only `value` can tell a set from a list."""
    if type(plain) is float:
        return int(plain) if plain.is_integer() else plain
    if type(plain) is str and type(value) is str:
        return plain
    value = unwrapped(value)
    if type(plain) is dict:
        keys = list(plain)
        if isinstance(value, dict) and len(value) == len(plain):
            keys = list(map(_normalized, plain, value))
        parts = map(_normalized, plain.values(), counterparts(plain, value, was_read=False))
        return dict(zip(keys, parts, strict=True))
    if type(plain) is list:
        items = list(map(_normalized, plain, counterparts(plain, value, was_read=False)))
        return sorted(items, key=_encode) if isinstance(value, set | frozenset) else items
    if isinstance(value, datetime) and value.utcoffset() and 1 < value.year < 9999:
        return msgspec.to_builtins(value.astimezone(UTC))
    if isinstance(value, Decimal) and value.is_finite():
        return str(value.normalize(_EXACT)) if value else "0"
    return plain
