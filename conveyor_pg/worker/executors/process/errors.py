"""Carries an exception between processes, with its type, message and traceback."""

import io
import pickle
import sys
from contextlib import suppress
from typing import Any


class RemoteTraceback(Exception):
    """The `__cause__` of an error from another process. Its message is the traceback there."""


def pack(error: BaseException, traceback: str = "") -> bytes:
    attributes = {name: _try_to_pickle(value) for name, value in vars(error).items()}
    classes = [
        (kind.__name__, kind.__module__, _try_to_pickle(kind)) for kind in type(error).__mro__
    ]
    return pickle.dumps((_try_to_pickle(error), classes, _message(error), attributes, traceback))


def unpack(packed: bytes) -> BaseException:
    whole, classes, message, attributes, traceback = pickle.loads(packed)
    error = _try_to_load(whole)
    # Pickle calls the class with the exception's `args`, which many classes take differently.
    attributes = {name: _try_to_load(value) for name, value in attributes.items()}
    if type(error).__name__ != classes[0][0] or _message(error) != message:
        error = _rebuild(classes, message, attributes)
    vars(error).update(attributes | vars(error))
    if traceback:
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{traceback}".rstrip()))
    assert isinstance(error, BaseException)
    return error


def _rebuild(
    classes: list[tuple[str, str, bytes]], message: str, attributes: dict[str, Any]
) -> Any:
    """An instance of the class itself if that will do, or else of a namesake."""
    name, module, _ = classes[0]
    namespace = {"__module__": module, "__str__": lambda self: message}
    for depth, (_, _, pickled) in enumerate(classes):
        base = _try_to_load(pickled)
        for is_namesake in (depth > 0, True):
            with suppress(Exception):
                kind: Any = type(name, (base,), namespace) if is_namesake else base
                error = kind.__new__(kind)
                BaseException.__init__(error, message)
                vars(error).update(attributes)
                if _message(error) == message:
                    return error
    return Exception(message)


def _message(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return "<the error's __str__ raised>"


def _try_to_pickle(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""


def _try_to_load(pickled: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(pickled)).load()
    except Exception:
        return None


class _Unpickler(pickle.Unpickler):
    """Imports nothing: a library that only handlers import may be the reason for isolating them."""

    def find_class(self, module: str, name: str) -> Any:
        module = "__main__" if module == "__mp_main__" else module
        if module not in sys.modules:
            raise pickle.UnpicklingError(module)
        return super().find_class(module, name)
