"""What a child is told as it starts, and how it loads the application from that."""

import importlib.util
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.middleware import Middleware
from conveyor_pg.worker.executors.process.pickling import MAIN, Packer
from conveyor_pg.worker.handlers import HandlerTable
from conveyor_pg.worker.isolation import Isolation

NEEDS_A_GUARD = (
    "each child process imports {}, which would start another worker there. "
    'Start the worker under `if __name__ == "__main__":`'
)
_IF_CHANGED = "If the code has changed since the worker started, restart the worker"


class Plan(NamedTuple):
    options: Isolation
    packed: bytes
    in_worker: list[Middleware]
    """The middleware that stays behind, because what it measures is kept in the worker."""


class _Main(NamedTuple):
    module: str | None
    """Set if it was run with `python -m`."""
    path: str


class _Application(NamedTuple):
    argv: list[str]
    has_django: bool
    main: _Main | None
    home: str | None
    handlers: bytes
    served: set[tuple[str, str, bool]]


def make_plan(
    options: Isolation,
    tables: dict[str, HandlerTable],
    build_handlers: Callable[[], dict[str, HandlerTable]],
    middleware: Sequence[Middleware],
) -> Plan:
    """Raises if a child could not get the handlers or the middleware."""
    packer = Packer()
    try:
        handlers = packer.pack((build_handlers, [m for m in middleware if not m._stays_in_worker]))
    except Exception as error:
        raise InvalidValue(
            f'with isolation="process", a child must be able to import the handlers, the middleware '
            f"and retry_delay, but {error}. Make it a global of a module"
        ) from error
    main = home = None
    if packer.needs_main or options.home in MAIN:
        main = _describe_main(packer.needs_main)
    if options.home not in MAIN and getattr(sys.modules.get(options.home), "__spec__", None):
        home = options.home
    application = _Application(sys.argv, _has_django(), main, home, handlers, _served_by(tables))
    return Plan(options, pickle.dumps(application), [m for m in middleware if m._stays_in_worker])


def load(packed: bytes) -> dict[str, HandlerTable]:
    """Runs in the child."""
    application: _Application = pickle.loads(packed)
    sys.argv[:] = application.argv
    if application.has_django:
        importlib.import_module("django").setup()
    if application.main is not None:
        _import_main(application.main)
    if application.home is not None:
        importlib.import_module(application.home)
    try:
        build_handlers, middleware = pickle.loads(application.handlers)
    except AttributeError as error:
        raise InvalidValue(
            f"{error}. A child has only what an import makes, so define handlers at the top level of "
            f'a module, and not under `if __name__ == "__main__":`. {_IF_CHANGED}'
        ) from error
    tables = build_handlers()
    # The worker would claim such jobs, and each would spend its attempts here.
    for queue_name, name, _ in application.served - _served_by(tables):
        raise InvalidValue(
            f"its imports do not make the worker's handler for {name!r} in {queue_name!r}. "
            f"{_IF_CHANGED}"
        )
    return {name: table.wrapped_in(middleware) for name, table in tables.items()}


def _served_by(tables: dict[str, HandlerTable]) -> set[tuple[str, str, bool]]:
    """Each queue and job name, and whether its handler takes a batch."""
    return {
        (queue_name, name, handler.batch is not None)
        for queue_name, table in tables.items()
        for name, handler in table.by_name.items()
    }


def _has_django() -> bool:
    """Settings that come from `configure()` are left to the module that calls it."""
    apps: Any = sys.modules.get("django.apps")
    return bool(apps and apps.apps.ready and sys.modules["django.conf"].settings.SETTINGS_MODULE)


def _describe_main(is_needed: bool) -> _Main | None:
    main = sys.modules["__main__"]
    spec, path = getattr(main, "__spec__", None), getattr(main, "__file__", "")
    if Path(path).is_file():
        # A child would find this out too, but only after it had run the script's other lines again.
        if b"__main__" not in Path(path).read_bytes():
            raise InvalidValue(NEEDS_A_GUARD.format(path))
    elif spec is None:
        if is_needed:
            raise InvalidValue(
                'with isolation="process", a child must be able to import the handlers, but they '
                "are in a notebook, a prompt or `python -c`. Move them to a module"
            )
        return None
    return _Main(spec and spec.name, path)


def _import_main(main: _Main) -> None:
    """It gets the name that multiprocessing gives it, so that a handler can use that too."""
    del sys.modules["__main__"]
    spec: Any = main.module and importlib.util.find_spec(main.module)
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    module.__file__, module.__spec__, module.__package__ = main.path, spec, spec and spec.parent
    if spec:
        code = spec.loader.get_code(main.module)
    else:
        code = compile(Path(main.path).read_bytes(), main.path, "exec")
    exec(code, vars(module))
