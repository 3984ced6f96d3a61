"""Finds the T of a handler that takes a `Job[T]`, however that is spelt or decorated."""

import functools
import inspect
import operator
import typing
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar, get_args, get_origin

from conveyor_pg._payloads.annotations import UNEVALUATED, resolve, visible_names
from conveyor_pg._payloads.reading import substitute, union_members
from conveyor_pg.values.job import Data, Job

# Names that a module may have imported for type checkers only.
_FALLBACK_NAMES = {"Job": Job, "conveyor_pg": SimpleNamespace(Job=Job)}


def check_takes_job(handler: Callable[..., object]) -> None:
    """A decorator's wrapper is what we call, so what it wraps may take anything."""
    if signature := _signature(handler):
        try:
            signature.bind(None)
        except TypeError:
            raise TypeError("it must take one argument, the job") from None


def data_type_of(handler: Callable[..., object], *, takes_list: bool = False) -> Any:
    """The outermost layer that names a type decides. A batch handler takes a list of jobs."""
    for depth, (layer, function, instance) in enumerate(_layers(handler)):
        signature = _signature(layer)
        parameters = list(signature.parameters.values()) if signature else []
        # A decorator may put other arguments before the job.
        for parameter in parameters if depth else parameters[:1]:
            try:
                names = _FALLBACK_NAMES | visible_names(function, instance)
                annotation = parameter.annotation
                if takes_list:
                    annotation = next(iter(get_args(resolve(annotation, names))), None)
                kind = _data_type(annotation, names)
            except (NameError, AttributeError, SyntaxError) as error:
                if not depth or parameter.name == "job" or "Job" in str(parameter.annotation):
                    raise TypeError(
                        f"its annotation {parameter.annotation!r} must resolve at run time, "
                        f"but {error}"
                    ) from None
            else:
                kind = substitute(kind, _type_arguments(instance))
                if kind not in (None, Any) and not _is_unbound(kind):
                    return kind
    return Any


def _signature(function: Callable[..., object]) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=False, **UNEVALUATED)
    except ValueError:  # a builtin that does not say
        return None


def _layers(handler: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The handler and all that it wraps, each with the function and the object behind it."""
    layer, instance = handler, None
    for _ in range(100):  # A mock has a __wrapped__ that never ends.
        function = layer
        while isinstance(function, functools.partial):
            function = function.func
        wrapped = getattr(layer, "__wrapped__", None) or getattr(function, "__wrapped__", None)
        if inspect.isclass(function):
            instance, function = function, function.__init__
        elif inspect.isroutine(function):
            instance = getattr(function, "__self__", instance)
        else:
            instance, function = function, function.__call__
        yield layer, function, instance
        if not callable(layer := wrapped or getattr(function, "__wrapped__", None)):
            return


def _data_type(annotation: Any, names: dict[str, Any]) -> Any:
    """None if `annotation` is not a job."""
    resolved = resolve(annotation, names)
    members, found = union_members(resolved), []
    for member in members:
        origin = get_origin(member) or member
        if members != [resolved]:  # An alias may have hidden more strings.
            inner = member
        elif origin is Job:
            return next(iter(get_args(member)), Any)
        elif origin is Annotated:
            inner = get_args(member)[0]
        elif isinstance(member, TypeVar | typing.NewType):
            inner = getattr(member, "__bound__", None) or getattr(member, "__supertype__", None)
        elif inspect.isclass(origin) and issubclass(origin, Job):
            return _type_arguments(member).get(Data, Any)
        else:
            return None
        if (kind := _data_type(inner, names)) is not None:
            found.append(kind)
    return Any if Any in found else functools.reduce(operator.or_, found) if found else None


def _type_arguments(generic: Any) -> dict[Any, Any]:
    """What the type variables of a class, or of an instance's class, and of its bases stand for."""
    generic = getattr(generic, "__orig_class__", generic)
    kind = get_origin(generic) or (generic if inspect.isclass(generic) else type(generic))
    arguments = dict(zip(getattr(kind, "__parameters__", ()), get_args(generic), strict=False))
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        origin = get_origin(base) or base
        if inspect.isclass(origin) and origin not in (typing.Generic, typing.Protocol):
            arguments |= _type_arguments(substitute(base, arguments))
    return arguments


def _is_unbound(kind: Any) -> bool:
    return isinstance(kind, TypeVar) and kind.__bound__ is None
