"""Reading a payload as the type that its handler or its definition declares."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

import msgspec

from conveyor_pg._payloads.classes import (
    ABSENT,
    SCALARS,
    counterparts,
    ignores_unknown,
    is_model,
    layout_of,
    unwrapped,
)

Decode = Callable[[str | bytes], Any]

_decode = msgspec.json.Decoder().decode
_WITHOUT_FIELDS = (*SCALARS, Any, object, dict, list, tuple, None, ..., Union, UnionType)


def decoder(kind: Any = Any, *, forbid_unknown: bool = False) -> Decode:
    """A function that reads JSON as `kind`, and raises if it does not fit."""
    if kind is Any:
        return _decode
    kind = without_alias(kind)
    decode = _lenient_decoder(kind)
    if not forbid_unknown or all(part in _WITHOUT_FIELDS for part in _mentioned(kind)):
        return decode
    is_lenient = ignores_unknown(kind)

    def decode_all(text: str | bytes) -> Any:
        value = decode(text)
        if path := _unknown_field(_decode(text), value, is_lenient):
            raise ValueError(f"it has the unknown field `${path:.200}`")
        return value

    return decode_all


def without_alias(kind: Any) -> Any:
    """What a `type` statement stands for, with its parameters filled in."""
    while hasattr(alias := get_origin(kind) or kind, "__value__"):
        arguments = dict(zip(alias.__type_params__, get_args(kind), strict=False))
        kind = substitute(alias.__value__, arguments)
    return kind


def substitute(kind: Any, arguments: dict[Any, Any]) -> Any:
    """Replaces the type variables in `kind`."""
    if get_origin(kind) and (parameters := getattr(kind, "__parameters__", ())):
        return kind[tuple(arguments.get(parameter, parameter) for parameter in parameters)]
    return next((given for variable, given in arguments.items() if variable is kind), kind)


def union_members(kind: Any) -> list[Any]:
    if get_origin(kind := without_alias(kind)) in (Union, UnionType):
        return [member for each in get_args(kind) for member in union_members(each)]
    return [kind]


def _mentioned(kind: Any, depth: int = 0) -> Iterator[Any]:
    """`kind` and the types in its brackets. An alias may mention itself, hence the depth."""
    origin = get_origin(kind := without_alias(kind))
    yield origin or kind
    for argument in get_args(kind) if origin is not Literal and depth < 5 else ():
        yield from _mentioned(argument, depth + 1)


def _lenient_decoder(kind: Any) -> Decode:
    if is_model(kind):
        decode: Decode = kind.model_validate_json
        return decode
    try:
        return msgspec.json.Decoder(kind, dec_hook=_load_model).decode
    except TypeError:  # msgspec has no unions of classes, other than tagged Structs.
        members = union_members(kind)
        classes = [member for member in members if _has_fields(member)]
        if len(members) > 1 and classes:
            others = [member for member in members if member not in classes]
            choices = classes + ([reduce(operator.or_, others)] if others else [])
            return partial(_decode_union, [_lenient_decoder(choice) for choice in choices])
        if any(map(is_model, _mentioned(kind))):
            from pydantic import TypeAdapter

            return TypeAdapter(kind).validate_json
        if get_origin(kind) is Annotated and len(union_members(get_args(kind)[0])) > 1:
            return _lenient_decoder(get_args(kind)[0])
        raise


def _has_fields(kind: Any) -> bool:
    kind = get_origin(kind) or kind
    return is_typeddict(kind) or (isinstance(kind, type) and layout_of(kind) is not None)


def _load_model(kind: Any, value: object) -> object:
    if not is_model(kind):
        raise NotImplementedError(f"{kind!r} cannot be read from JSON")
    return kind.model_validate_json(msgspec.json.encode(value))


def _decode_union(decoders: list[Decode], text: str | bytes) -> Any:
    """The member that fits best: with no unknown field, and then with the fewest left unfilled."""
    plain, fits, problems = _decode(text), [], []
    for decode in decoders:
        try:
            value = decode(text)
        except (ValueError, msgspec.DecodeError) as error:
            problems.append(describe(error))
        else:
            layout = layout_of(type(value))
            unfilled = abs(len(layout.stored) - len(plain)) if layout and type(plain) is dict else 0
            fits.append(((bool(_unknown_field(plain, value, False)), unfilled), value))
    if not fits:
        raise ValueError(f"it fits no member of the union: {'; '.join(problems)}")
    closest = min(distance for distance, _ in fits)
    best, *others = (value for distance, value in fits if distance == closest)
    for other in others:
        if other != best:
            raise ValueError(
                f"it fits both {type(best).__name__} and {type(other).__name__}. "
                "Give each a Literal field that tells them apart"
            )
    return best


def _unknown_field(plain: Any, value: Any, is_lenient: bool) -> str | None:
    """The path of something in the JSON `plain` that was dropped when it was read as `value`.

    A TypedDict is a plain dict by now, so it is as lenient as the class that holds it.
    """
    if type(plain) is not dict and type(plain) is not list:
        return None
    if layout := layout_of(type(value)):
        if type(plain) is dict and _is_flat_and_known(plain, value, layout.read):
            return None
        value, is_lenient = unwrapped(value), layout.ignores_unknown
    elif type(plain) is type(value) and plain == value:
        return None
    items = plain.items() if type(plain) is dict else enumerate(plain)
    for (key, item), part in zip(items, counterparts(plain, value, was_read=True), strict=True):
        if type(part) in SCALARS or (part is ABSENT and is_lenient):
            continue
        path = "" if part is ABSENT else _unknown_field(item, part, is_lenient)
        if path is not None:
            return f".{key}{path}" if type(plain) is dict else f"[{key}]{path}"
    return None


def _is_flat_and_known(plain: dict[str, Any], value: object, keys: Mapping[str, str]) -> bool:
    """The usual case, which is quicker to rule in than to walk."""
    for key, item in plain.items():
        if key not in keys:
            return False
        if type(item) not in SCALARS:
            part = getattr(value, keys[key], None)
            if type(part) is not type(item) or part != item:
                return False
    return True


def describe(error: Any) -> str:
    """Why a payload was not read. pydantic's own message would quote the payload."""
    if not hasattr(error, "error_count"):
        return str(error)
    return "; ".join(
        f"{each['msg']} - at `{'.'.join(map(str, ['$', *each['loc']]))}`"
        for each in error.errors()[:5]
    )
