"""What dataclasses, msgspec Structs and pydantic models have in common: named fields."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import msgspec

SCALARS = frozenset({str, int, float, bool, type(None)})
ARRAYS = (list, tuple, set, frozenset, deque)
ABSENT: Any = object()


class Layout(NamedTuple):
    """A class's fields, and the JSON keys that stand for them."""

    attributes: tuple[str, ...]
    """Everything that makes up an instance's value."""
    stored: tuple[str, ...]
    """Those of them that it writes."""
    read: Mapping[str, str]
    """The JSON keys that the class reads, each with the attribute that it fills, or else ""."""
    written: Mapping[str, str]
    """The same, for the keys that it may write."""
    ignores_unknown: bool


def is_model(kind: object) -> bool:
    """Recognises a pydantic model without importing pydantic."""
    return isinstance(kind, type) and hasattr(kind, "model_validate_json")


def ignores_unknown(kind: object) -> bool:
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    return getattr(kind, "ignore_unknown_fields", config.get("extra") in ("ignore", "allow"))


def _layout_of(kind: Any) -> Layout | None:
    """None for a class that has no fields."""
    if is_model(kind):
        return _model_layout(kind)
    if issubclass(kind, msgspec.Struct):
        names = kind.__struct_fields__
        keys = dict(zip(kind.__struct_encode_fields__, names, strict=True))
        if tag := kind.__struct_config__.tag_field:
            keys = {tag: ""} | keys
    elif dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        fields = getattr(kind, "__attrs_attrs__", None) or dataclasses.fields(kind)
        names = tuple(field.name for field in fields)
        keys = {name: name for name in names}
    else:
        return None
    return Layout(names, names, keys, keys, ignores_unknown(kind))


layout_of: Callable[[Any], Layout | None] = lru_cache(maxsize=1024)(_layout_of)


def _model_layout(model: Any) -> Layout:
    config, fields = model.model_config, model.model_fields
    read = dict.fromkeys(model.__pydantic_decorators__.computed_fields, "")
    written = {name: name for name in fields}
    for name, field in fields.items():
        written[field.serialization_alias or name] = name
        alias = field.validation_alias if config.get("validate_by_alias", True) else None
        if alias is None or config.get("populate_by_name") or config.get("validate_by_name"):
            read[name] = name
        for choice in getattr(alias, "choices", [alias] if alias else []):
            first, *deeper = getattr(choice, "path", [choice])
            read[first] = "" if deeper else name
    extra = ("model_extra",) if config.get("extra") == "allow" else ()
    attributes = (*fields, *model.__private_attributes__, *extra)
    stored = (*(name for name, field in fields.items() if not field.exclude), *extra)
    # A validator that sees the input first may give a meaning to any key.
    validators = model.__pydantic_decorators__.model_validators.values()
    reads_any_key = config.get("extra") is None and any(v.info.mode != "after" for v in validators)
    return Layout(attributes, stored, read, written, reads_any_key or ignores_unknown(model))


def unwrapped(value: Any) -> Any:
    """A pydantic RootModel is written as what it holds."""
    while getattr(type(value), "__pydantic_root_model__", False):
        value = value.root
    return value


def counterparts(plain: Any, value: Any, *, was_read: bool) -> Iterable[Any]:
    """For each item of the JSON object or array `plain`, the part of `value` that it stands for.

    That is None where it is not known, and ABSENT for a key that `value` has no place for.
    `was_read` says that `value` was made from `plain`, and not the other way round.
    """
    if layout := layout_of(type(value)):
        keys = layout.read if was_read else layout.written
        if type(plain) is dict:
            return [getattr(value, keys[key], None) if key in keys else ABSENT for key in plain]
        fields = [getattr(value, name, None) for name in keys.values()][: len(plain)]
        return fields + [ABSENT] * (len(plain) - len(fields))
    if type(plain) is dict and isinstance(value, dict):
        if len(plain) == len(value) and plain.keys() != value.keys():  # The keys were converted.
            return value.values()
        return [value.get(key, ABSENT if len(value) < len(plain) else None) for key in plain]
    if type(plain) is list and isinstance(value, ARRAYS) and len(value) == len(plain):
        # A set that was read has lost the order, which matters only if its items differ in class.
        is_shuffled = was_read and isinstance(value, set | frozenset)
        if not (is_shuffled and len(set(map(type, value))) > 1):
            return value
    return repeat(None, len(plain))
