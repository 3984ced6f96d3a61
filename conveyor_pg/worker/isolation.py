"""The options of `isolation="process"`, once they have been checked."""

import os
import re
import sys
from typing import NamedTuple

from conveyor_pg import _checks
from conveyor_pg.errors import InvalidValue

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?")
_LEAST_MEMORY = 16 * 2**20


class Isolation(NamedTuple):
    max_jobs: int | None
    max_memory: int | None
    kill_after: float
    home: str
    """The module that made the worker. A child imports it, for whatever it sets up."""


def check_isolation(
    isolation: object, max_jobs: object, max_memory: object, kill_after: object
) -> Isolation | None:
    """None means that handlers run in the worker's own process."""
    if isolation == "thread":
        given = {
            "max_jobs_per_process": max_jobs,
            "max_memory": max_memory,
            "kill_after": kill_after,
        }
        for name, value in given.items():
            if value is not None:
                raise InvalidValue(f'{name} needs isolation="process": a thread cannot be ended')
        return None
    if isolation != "process":
        raise InvalidValue(f'isolation must be "thread" or "process", not {isolation!r:.60}')
    if os.name != "posix":
        raise InvalidValue('isolation="process" needs process groups, which Windows lacks')
    return Isolation(
        None if max_jobs is None else _checks.integer("max_jobs_per_process", max_jobs, 1, 2**62),
        None if max_memory is None else _bytes(max_memory),
        1.0 if kill_after is None else _checks.seconds("kill_after", kill_after),
        _calling_module(),
    )


def _bytes(size: object) -> int:
    if isinstance(size, int) and not isinstance(size, bool):
        count = size
    elif not isinstance(size, str):
        raise _checks.wrong_type("max_memory", "a number of bytes, or text such as '1GiB'", size)
    elif found := _SIZE.fullmatch(size.strip().lower()):
        number, prefix, is_binary = found.groups()
        count = int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))
    else:
        raise InvalidValue(
            f"max_memory {size!r:.60} is not a size: write it like '512MB' or '1GiB'"
        )
    if count < _LEAST_MEMORY:
        raise InvalidValue(
            f"max_memory {size!r} is less than Python itself needs: give a unit, as in '512MiB'"
        )
    return count


def _calling_module() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("conveyor_pg."):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
