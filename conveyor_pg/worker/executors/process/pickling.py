"""Pickles handlers and middleware so that a child gets the very objects that its own imports make.

Pickle finds functions and classes by name. This finds any other global in the same way, such as a
definition, or the middleware of a global store. What is not a global is copied.
"""

import io
import pickle
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from conveyor_pg._database import Database
from conveyor_pg.client.base_queue import BaseQueue
from conveyor_pg.client.definitions import BaseDefinition
from conveyor_pg.client.store import BaseStore
from conveyor_pg.values.middleware import Middleware

MAIN = ("__main__", "__mp_main__")  # It has the second name in a process of multiprocessing's.
_OURS = (BaseDefinition, BaseQueue, BaseStore, Middleware)
_HOLDERS_OF_MIDDLEWARE = tuple(
    f"conveyor_pg.{name}" for name in ("client.store", "client.async_store", "worker.workers")
)


class _Place(NamedTuple):
    module: str
    name: str
    position: int | None = None
    """In that global's `middleware`."""


class Packer:
    def __init__(self) -> None:
        self.needs_main = False
        self._copying: set[int] = set()

    def pack(self, value: object) -> bytes:
        reduce = self._reduce

        class Pickler(pickle.Pickler):
            def reducer_override(self, obj: object) -> Any:
                return reduce(obj)

        Pickler(stream := io.BytesIO()).dump(value)
        return stream.getvalue()

    @cached_property
    def _places(self) -> dict[int, _Place]:
        places: dict[int, _Place] = {}
        for value, place in _globals():
            places.setdefault(id(value), place)
        return places

    def _reduce(self, value: Any) -> Any:
        is_named = isinstance(value, FunctionType | type)
        if is_named and _has_its_own_name(value):
            self.needs_main |= value.__module__ in MAIN
            return NotImplemented
        place = None if id(value) in self._copying else self._places.get(id(value))
        if place and (callable(value) or isinstance(value, _OURS) or not self._copy(value)):
            self.needs_main |= place.module == "__main__"
            # The child will lack a global that was set under the main guard.
            may_be_missing = place.module == "__main__" or place.position is not None
            return _find, (place, type(value).__name__, may_be_missing and self._copy(value))
        if is_named:
            raise pickle.PicklingError(
                f"{value.__module__}.{value.__qualname__} is not at the top level of its module"
            )
        if isinstance(value, BaseQueue):
            return partial(type(value), value.name, store=value.store, **value._defaults), ()
        if isinstance(value, Database):
            schema = value._schema and value._schema.name
            return Database, (value._url, schema, value._pool_size, value._listen_url)
        return NotImplemented

    def _copy(self, value: object) -> bytes | None:
        self._copying.add(id(value))
        try:
            return self.pack(value)
        except Exception:
            return None
        finally:
            self._copying.remove(id(value))


def _has_its_own_name(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value or value.__module__ == "builtins"


def _globals() -> Iterator[tuple[object, _Place]]:
    """A module is listed after those that it imports, so the first to hold a value has made it."""
    modules = sys.modules.copy()
    modules["__main__"] = modules.pop("__main__")
    for module_name, module in modules.items():
        if issubclass(type(module), ModuleType) and module_name not in ("builtins", "__mp_main__"):
            for name, value in object.__getattribute__(module, "__dict__").copy().items():
                yield value, _Place(module_name, name)
                if type(value).__module__ in _HOLDERS_OF_MIDDLEWARE:
                    for index, each in enumerate(getattr(value, "middleware", ())):
                        yield each, _Place(module_name, name, index)


def _find(place: _Place, kind: str, copy: bytes | None) -> object:
    found: Any = getattr(import_module(place.module), place.name, None)
    if place.position is not None:
        found = dict(enumerate(getattr(found, "middleware", ()))).get(place.position)
    if type(found).__name__ == kind:
        return found
    if copy:
        return pickle.loads(copy)
    raise AttributeError(f"importing {place.module} does not make the {kind} {place.name!r}")
