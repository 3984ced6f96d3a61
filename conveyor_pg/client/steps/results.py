"""Writes a step's result as JSON, and reads it back as the type that its function declares."""

import functools
import inspect
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from types import FunctionType
from typing import Any, Self, TypeVar, get_args, get_origin
from weakref import WeakKeyDictionary

import msgspec

from conveyor_pg import _payloads
from conveyor_pg._payloads.annotations import UNEVALUATED, resolve, visible_names
from conveyor_pg._payloads.classes import SCALARS, layout_of
from conveyor_pg._payloads.reading import decoder, describe
from conveyor_pg._payloads.round_trip import DataType
from conveyor_pg.errors import InvalidType, InvalidValue, PayloadError
from conveyor_pg.values.directives import Unrecoverable


class ResultType:
    def __init__(self, kind: Any) -> None:
        self._decode = decoder(kind)
        self._declared = None if kind is Any else DataType("a step", kind)

    def encode(self, what: str, value: object) -> bytes:
        """A result that does not fit its type is stored anyway, so that its work is not repeated."""
        if self._declared is not None and type(value) not in SCALARS:
            with suppress(InvalidType, InvalidValue):
                return self._declared.encode(value)
        try:
            return _payloads.encode(what, value)
        except (InvalidType, InvalidValue) as error:  # Running it again would not help.
            raise Unrecoverable(str(error)) from None

    def decode(self, what: str, stored: msgspec.Raw) -> Any:
        try:
            return self._decode(bytes(stored))
        except Exception as error:
            raise PayloadError(f"{what} does not fit its type: {describe(error)}") from None


_PLAIN = ResultType(Any)
_by_function: WeakKeyDictionary[Any, ResultType] = WeakKeyDictionary()


def result_type_of(function: Any, given: Any) -> ResultType:
    """Raises before the function is called, if what it declares could not be read from JSON."""
    try:
        if given is not None:
            return _for_kind(given)
        return _PLAIN if function is None else _declared_by(function)
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        what = f"{given!r}" if given is not None else f"the return annotation of {function!r}"
        raise InvalidType(
            f"a step cannot use {what}, which must resolve at run time to a type that can be read "
            f"from JSON: {error}"
        ) from None


@functools.lru_cache(maxsize=1024)
def _for_kind(kind: Any) -> ResultType:
    is_open = kind in (object, Self) or isinstance(kind, TypeVar)
    return _PLAIN if is_open else ResultType(kind)


def _declared_by(function: Any) -> ResultType:
    if type(function) is FunctionType and (known := _by_function.get(function)):
        return known
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isclass(function):
        made: Any = function
        return _for_kind(made) if layout_of(made) or made in SCALARS else _PLAIN
    if not inspect.isroutine(function := inspect.unwrap(function)):
        function = function.__call__
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        return _PLAIN
    if (known := _by_function.get(function)) is None:
        annotation = inspect.signature(function, **UNEVALUATED).return_annotation
        is_absent = annotation is inspect.Signature.empty
        kind = Any if is_absent else resolve(annotation, visible_names(function))
        if get_origin(kind) in (Awaitable, Coroutine):
            kind = get_args(kind)[-1]
        known = _by_function[function] = _for_kind(kind)
    return known
