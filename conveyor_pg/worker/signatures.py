"""Finds the T of a handler that takes a `Job[T]`, however that is spelt or decorated."""

import functools
import inspect
import operator
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Annotated, Any, TypeVar, get_args, get_origin

from conveyor_pg._payloads.reading import substitute, union_members
from conveyor_pg.values.job import Data, Job

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _UNEVALUATED: dict[str, Any] = {}

# Names that a module may have imported for type checkers only.
_FALLBACK_NAMES = vars(typing) | {"Job": Job, "conveyor_pg": SimpleNamespace(Job=Job)}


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
                names, annotation = _names(function, instance), parameter.annotation
                if takes_list:
                    annotation = next(iter(get_args(_resolve(annotation, names))), None)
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
        return inspect.signature(function, follow_wrapped=False, **_UNEVALUATED)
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


def _names(function: Any, instance: Any) -> dict[str, Any]:
    """What an annotation that is a string can see. `functools.wraps` copies them outwards."""
    names = _FALLBACK_NAMES | getattr(function, "__globals__", {})
    function = inspect.unwrap(function)
    names |= getattr(function, "__globals__", {})
    if code := getattr(function, "__code__", None):
        names |= _enclosing_locals(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                names[name] = cell.cell_contents
    classes = (instance if inspect.isclass(instance) else type(instance)).__mro__
    for owner in (*reversed(classes), function):
        if owner is not function:  # Its methods must not hide builtins, such as `list`.
            names |= {k: v for k, v in vars(owner).items() if not inspect.isroutine(v)}
        parameters = getattr(owner, "__type_params__", ())
        names |= {p.__name__: p for p in parameters} if isinstance(parameters, tuple) else {}
    return names


def _enclosing_locals(code: CodeType) -> dict[str, Any]:
    """The variables of the functions in which `code` was defined, if they are still running."""
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_code
        is_around = code.co_qualname.startswith(f"{caller.co_qualname}.<locals>.")
        if is_around and caller.co_filename == code.co_filename:
            names = dict(frame.f_locals) | names
    return names


def _resolve(annotation: Any, names: dict[str, Any]) -> Any:
    """Only this annotation is resolved: the others may name what exists only for type checkers."""
    holder = SimpleNamespace(__annotations__={"job": annotation})
    return typing.get_type_hints(holder, names, {}, include_extras=True)["job"]


def _data_type(annotation: Any, names: dict[str, Any]) -> Any:
    """None if `annotation` is not a job."""
    resolved = _resolve(annotation, names)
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
