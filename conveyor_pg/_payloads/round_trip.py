"""Encoding a job's data. What has a type is read back at once, to see that it arrives as given."""

from collections import OrderedDict
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

from conveyor_pg._payloads import AS_TEXT, Unstorable, encode, write, write_whole
from conveyor_pg._payloads.classes import ABSENT, ARRAYS, SCALARS, layout_of
from conveyor_pg._payloads.reading import Decode, decoder, describe
from conveyor_pg.errors import InvalidType, InvalidValue


class DataType:
    """The type of a definition's data, or of a task's argument or result."""

    def __init__(
        self, job_name: str, kind: Any, what: str = "data", is_exact: bool = False
    ) -> None:
        """With `is_exact`, a value may not arrive in its JSON form, such as a date as text."""
        self._job_name, self._what, self._is_exact = job_name, what, is_exact
        self._kind, self.decode = kind, decoder(kind, forbid_unknown=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return DataType, (self._job_name, self._kind, self._what, self._is_exact)

    def encode(self, data: object) -> bytes:
        encoded = encode(self._what, data, self._write, is_typed=True)
        if type(data) in SCALARS or not layout_of(type(data)):  # It may not have been read back.
            try:
                self._read(encoded)
            except Unstorable as error:
                raise error.about(self._what) from None
        return encoded

    def _write(self, data: object, depth: int) -> bytes:
        try:
            _compare(data, self._read(encoded := write(data, depth)), self._is_exact)
        except Unstorable as error:
            try:  # A pydantic model may write an alias that it does not read.
                _compare(data, self._read(encoded := write(data, depth, False)), self._is_exact)
            except Unstorable:
                raise error from None
        return encoded

    def _read(self, encoded: bytes) -> object:
        try:
            return self.decode(encoded)
        except Exception as error:
            problem = f"does not fit the job {self._job_name!r}: {describe(error)}"
            raise Unstorable(InvalidType, problem) from None


def write_instance(value: object, depth: int) -> bytes:
    """For data without a definition: a handler that declares this class must get this value."""
    kind: Any = type(value)
    decode = _decoder_for(getattr(value, "__orig_class__", kind))
    if decode is None:
        return write_whole(value, depth)
    encoded = write(value, depth)
    try:
        arrived = decode(encoded)
    except Exception as error:
        problem = f"cannot be read back as a {type(value).__name__}: {describe(error)}"
        raise Unstorable(InvalidType, problem) from None
    _compare(value, arrived, is_declared=True)
    return encoded


@lru_cache(maxsize=1024)
def _decoder_for(kind: Any) -> Decode | None:
    """None if no handler could declare `kind`, or only with type arguments that we do not know."""
    try:
        return None if getattr(kind, "__parameters__", ()) else decoder(kind)
    except (NameError, TypeError):
        return None


def _compare(given: Any, arrived: Any, is_declared: bool) -> None:
    """Raises unless they are the same value. Python's == would pass True for 1, and skip fields.

    `is_declared` is true among an instance's fields. Elsewhere a value may stand for its JSON form,
    or the other way round, as when a dict is given for a dataclass.
    """
    kind = type(given)
    if kind is not type(arrived) and not _is_same_kind(given, arrived):
        if not is_declared and _is_conversion(given, arrived):
            return
        if not _is_plain_form(given, arrived):
            raise _changed(f"would arrive as {type(arrived).__name__}, not {kind.__name__}")
    pairs: Any
    if layout := layout_of(kind):
        is_declared = True
        pairs = [
            (name, getattr(given, name, ABSENT), getattr(arrived, name, ABSENT))
            for name in layout.attributes
        ]
    elif isinstance(given, dict):
        pairs = _paired_items(given, arrived, is_declared)
    elif isinstance(given, ARRAYS) and not isinstance(given, set | frozenset):
        if len(given) != len(arrived):
            raise _changed("would arrive with another length")
        pairs = zip(range(len(given)), given, arrived, strict=True)
    elif _is_equal(given, arrived):
        return
    else:
        raise _changed("would arrive with another value")
    for key, mine, theirs in pairs:
        if type(mine) in SCALARS and type(mine) is type(theirs) and mine == theirs:
            continue
        try:
            _compare(mine, theirs, is_declared)
        except Unstorable as error:
            error.path.append(key)
            raise


def _paired_items(given: Any, arrived: Any, is_declared: bool) -> list[tuple[Any, Any, Any]]:
    if type(arrived) is OrderedDict:
        keys = [str(key).encode() for key in given]
        if keys != sorted(keys, key=lambda key: (len(key), key)):
            raise _changed("would arrive in jsonb's order of keys")
    if given.keys() == arrived.keys():
        return [(key, item, arrived[key]) for key, item in given.items()]
    if len(given) != len(arrived):
        raise _changed("would arrive with other keys")
    for mine, theirs in zip(given, arrived, strict=True):
        try:
            _compare(mine, theirs, is_declared)
        except Unstorable:
            raise _changed("would arrive with other keys") from None
    return list(zip(given, given.values(), arrived.values(), strict=True))


def _is_same_kind(given: Any, arrived: Any) -> bool:
    """Whether a type checker would take `given` where the class of `arrived` is declared."""
    if type(arrived) is float:
        return isinstance(given, int | float) and not isinstance(given, bool)
    if type(arrived) in (str, int, dict, list, tuple) and isinstance(given, type(arrived)):
        return not isinstance(given, bool)
    if {type(given), type(arrived)} in ({tuple, list}, {set, frozenset}, {bytes, bytearray}):
        return True
    return _generic_origin(given) is _generic_origin(arrived)


def _is_plain_form(given: Any, arrived: Any) -> bool:
    """Whether `arrived` can equal `given` and lose nothing, as for a field `total: Decimal = 0`."""
    if type(given) is int and type(arrived) is Decimal:
        return True
    is_subclass = isinstance(arrived, type(given)) and not isinstance(arrived, bool)
    return type(given) in (str, int, tuple) and is_subclass


def _generic_origin(value: object) -> object:
    """To pydantic, Box and Box[int] are two classes."""
    return getattr(type(value), "__pydantic_generic_metadata__", {}).get("origin") or type(value)


def _is_conversion(given: Any, arrived: Any) -> bool:
    if type(given) in SCALARS or type(given) in (dict, list, tuple):
        return True
    has_json_form = isinstance(given, (*AS_TEXT, Enum, tuple)) or layout_of(type(given))
    return bool(has_json_form) and (type(arrived) in SCALARS or type(arrived) in (dict, list))


def _is_equal(given: Any, arrived: Any) -> bool:
    if isinstance(given, datetime | time):
        # Text keeps the offset, and so the instant, but not the name of the zone.
        offset = given.utcoffset()
        return (
            given.replace(tzinfo=None) == arrived.replace(tzinfo=None)
            and offset == arrived.utcoffset()
            and (offset is not None or (given.tzinfo, given.fold) == (None, 0))
        )
    if isinstance(given, Decimal):
        return given.as_tuple() == Decimal(arrived).as_tuple()
    kind: Any = type(given)
    if kind.__eq__ is object.__eq__ and not isinstance(given, Enum):  # It has no ==.
        return given is arrived or given.__getstate__() == arrived.__getstate__()
    is_equal = given == arrived
    return bool(is_equal.all() if hasattr(is_equal, "all") else is_equal)  # as for a NumPy array


def _changed(problem: str) -> Unstorable:
    return Unstorable(
        InvalidValue,
        f"{problem}. A field or a parameter must declare its exact type, and be read as it is written: "
        "look for an alias, an exclusion, a validator or a union",
    )
