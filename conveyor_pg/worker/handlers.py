"""What a worker needs to know about a handler: where it runs, and the type of its data."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from conveyor_pg import _checks
from conveyor_pg._payloads.reading import decoder
from conveyor_pg.client.definitions import Backoff, BaseDefinition
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values.batch import Batch
from conveyor_pg.values.job import Job
from conveyor_pg.values.middleware import Middleware
from conveyor_pg.worker.signatures import check_takes_job, data_type_of
from conveyor_pg.worker.wrapping import wrap

HandlerFunction = Callable[[Job[Any]], object] | Batch[Any]
Handlers = HandlerFunction | Mapping[str, HandlerFunction] | Sequence[BaseDefinition[Any]]

# The options that matter once a job has been claimed, and so can still come from its worker.
_ATTEMPT_OPTIONS = ("max_attempts", "max_stalls", "timeout", "backoff", "max_backoff")


class Handler(NamedTuple):
    function: Callable[[Any], Any]
    """Takes a job, or a list of them if `batch` is set."""
    is_async: bool
    decode: Callable[[str], Any]
    retry_delay: Backoff | None
    batch: Batch[Any] | None = None
    retry_on: tuple[type[BaseException], ...] | None = None


class HandlerTable:
    """One handler for every name, or one for each of some names."""

    def __init__(self, queue_name: str, handlers: Handlers, retry_delay: Backoff | None) -> None:
        self.queue_name = queue_name
        self.by_name: dict[str, Handler] = {}
        self.default: Handler | None = None
        self.job_options: dict[str, dict[str, Any]] = {}
        if isinstance(handlers, BaseDefinition):
            handlers = [handlers]
        if isinstance(handlers, Mapping):
            for name, handler in handlers.items():
                self.by_name[_checks.name("a handler's job name", name)] = _describe(
                    handler, retry_delay
                )
        elif isinstance(handlers, list | tuple):
            for definition in handlers:
                self._define(queue_name, definition, retry_delay)
        else:
            self.default = _describe(handlers, retry_delay)
        if not (self.by_name or self.default):
            raise InvalidValue("the handlers are empty, so this worker could run nothing")

    @property
    def batches(self) -> dict[str, Batch[Any]]:
        """Each batch handler, by its job name or "__all__"."""
        handlers = {"__all__": self.default} if self.default else self.by_name
        return {name: h.batch for name, h in handlers.items() if h.batch}

    def wrapped_in(self, middleware: Sequence[Middleware]) -> "HandlerTable":
        def wrapped(handler: Handler) -> Handler:
            return handler._replace(function=wrap(handler.function, handler.is_async, middleware))

        table = copy.copy(self)
        table.by_name = {name: wrapped(handler) for name, handler in self.by_name.items()}
        table.default = self.default and wrapped(self.default)
        return table

    def _define(self, queue_name: str, definition: object, retry_delay: Backoff | None) -> None:
        if not isinstance(definition, BaseDefinition):
            raise _checks.wrong_type("each handler in a list", "a task or a definition", definition)
        if definition.queue_name != queue_name:
            raise InvalidValue(f"{definition!r} is not for this worker's queue, {queue_name!r}")
        if definition._function is None:
            raise InvalidValue(f"{definition!r} has no handler: decorate one with its .handler")
        handler = _describe(
            definition._function,
            definition._retry_delay or retry_delay,
            definition._data_type.decode,
        )._replace(retry_on=definition._retry_on)
        options = definition._queue._defaults | definition._options
        for_attempts = {key: options[key] for key in _ATTEMPT_OPTIONS if key in options}
        for name in (definition.name, *definition.aliases):
            if name in self.by_name:
                raise InvalidValue(
                    f"two definitions have the name {name!r}: give one another name="
                )
            self.by_name[name] = handler
            if name != definition.name:  # The database learns of an alias from the worker's lease.
                self.job_options[name] = for_attempts | {"alias_of": definition.name}
            elif for_attempts:
                self.job_options[name] = for_attempts


def _describe(
    handler: object, retry_delay: Backoff | None, decode: Callable[[str], Any] | None = None
) -> Handler:
    batch = None
    if isinstance(handler, Batch):
        batch, handler = handler, handler.function
    if isinstance(handler, BaseDefinition):
        raise InvalidType(f"{handler!r} is not a function of a job: give the worker a list of such")
    if not callable(handler):
        raise _checks.wrong_type("handler", "a function, or a mapping of names to them", handler)
    function: Any = handler
    while isinstance(function, functools.partial):
        function = function.func
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = function.__call__
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidType(f"the handler {handler!r} is a generator, so its body would never run")
    try:
        check_takes_job(handler)
        decode = decode or decoder(data_type_of(handler, takes_list=batch is not None))
    except (NameError, TypeError) as error:
        raise InvalidType(f"the handler {handler!r} cannot be used: {error}") from None
    return Handler(handler, inspect.iscoroutinefunction(function), decode, retry_delay, batch)
