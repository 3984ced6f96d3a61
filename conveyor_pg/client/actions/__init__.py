"""What an operator can do, in the words that the CLI and the dashboard both show.

An action is a function `(store, actor, *, ..., dry_run=False) -> Reply`. With `dry_run` it changes
nothing, and says what it would touch. Without, it acts, and says what happened. Its keyword
arguments are the body of the dashboard's POST request of the same name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from conveyor_pg._db.session import collecting_warnings
from conveyor_pg.client.store import Store
from conveyor_pg.errors import ConveyorError


class Reply(NamedTuple):
    message: str
    """Whole sentences, for people."""
    result: Any = None
    """The same, for programs."""
    warnings: tuple[str, ...] = ()
    """Whatever the person may not expect, in whole sentences."""


Action = Callable[..., Reply]


class LeftAlone(ConveyorError):
    """The job is not in a state that the action applies to."""


def perform(action: Action, store: Store, actor: str | None = None, **arguments: Any) -> Reply:
    """Calls an action, and adds the database's warnings to its own."""
    with collecting_warnings() as heard:
        reply = action(store, actor, **arguments)
    return reply._replace(warnings=(*reply.warnings, *map(sentence, dict.fromkeys(heard))))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else ".")


def counted(number: int, noun: str = "job") -> str:
    """Such as "1 job" or "1,200 jobs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
