"""Checks the queues that a worker is given, and finds each one's handlers."""

from collections.abc import Mapping
from typing import Any

from conveyor_pg import _checks
from conveyor_pg.client.definitions import Backoff
from conveyor_pg.errors import InvalidValue
from conveyor_pg.worker.handlers import Handlers, HandlerTable

_HEAVIEST = 1_000_000


def check_queues(queues: object) -> tuple[list[str], list[int] | None]:
    """Returns their names, and their weights if they have any."""
    if not isinstance(queues, Mapping | list | tuple):
        if not isinstance(queues, str):
            wanted = "a string, a list of them in order of preference, or a mapping to weights"
            raise _checks.wrong_type("the queue's name", wanted, queues)
        queues = [queues]
    names = [_checks.name("the queue's name", name) for name in queues]
    if not names:
        raise InvalidValue("a worker needs at least one queue")
    if len(set(names)) < len(names):
        raise InvalidValue(
            f"the queue {max(names, key=names.count)!r} is listed twice: to give it a larger "
            "share, use a mapping from names to weights"
        )
    if not isinstance(queues, Mapping):
        return names, None
    return names, [
        _checks.integer(f"the weight of {name!r}", weight, 1, _HEAVIEST)
        for name, weight in queues.items()
    ]


def tables_by_queue(
    names: list[str], handlers: Handlers, retry_delay: Backoff | None
) -> dict[str, HandlerTable]:
    """A function or a mapping serves every queue. A definition serves only its own."""
    if len(names) == 1 or not isinstance(handlers, list | tuple) or not handlers:
        return {name: HandlerTable(name, handlers, retry_delay) for name in names}
    own: dict[str, list[Any]] = {name: [] for name in names}
    for definition in handlers:
        name = getattr(definition, "queue_name", names[0])  # The table refuses anything else.
        if name not in own:
            raise InvalidValue(f"{definition!r} is not for any of this worker's queues, {names}")
        own[name].append(definition)
    tables = {name: HandlerTable(name, own[name], retry_delay) for name in names if own[name]}
    if unserved := [name for name in names if name not in tables]:
        raise InvalidValue(
            f"no handler in the list is for the queue {unserved[0]!r}: add one, or leave that queue out"
        )
    return tables
