"""Resolves a function's annotations one at a time, as others may exist only for type checkers."""

import inspect
import sys
import typing
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    UNEVALUATED: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    UNEVALUATED: dict[str, Any] = {}


def resolve(annotation: Any, names: dict[str, Any]) -> Any:
    holder = SimpleNamespace(__annotations__={"it": annotation})
    return typing.get_type_hints(holder, names, {}, include_extras=True)["it"]


def visible_names(function: Any, instance: Any = None) -> dict[str, Any]:
    """The names that the function's string annotations may use, whether or not it is wrapped."""
    names = vars(typing) | getattr(function, "__globals__", {})
    function = inspect.unwrap(function)
    names |= getattr(function, "__globals__", {})
    if code := getattr(function, "__code__", None):
        names |= enclosing_locals(code)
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


def enclosing_locals(code: CodeType) -> dict[str, Any]:
    """The variables of the functions in which `code` was defined, if they are still running."""
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_code
        is_around = code.co_qualname.startswith(f"{caller.co_qualname}.<locals>.")
        if is_around and caller.co_filename == code.co_filename:
            names = dict(frame.f_locals) | names
    return names
