"""Running one operation on every shard at once, and saying what came of it.

Each shard's call has a thread of its own, for the async twin too. Unlike a task, such a thread can be
left behind when its server hangs, and then holds up neither the caller nor the end of the program.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, Generic

from conveyor_pg._db.session import collecting_warnings
from conveyor_pg._ops import Op, T, Wait
from conveyor_pg.errors import DatabaseUnavailable, InvalidValue, ShardError, ShardUnavailable

logger = logging.getLogger("conveyor_pg")

_REPORT_AFTER = 2.0


class Calls(Generic[T]):
    """Starts `call(name)` for each shard. The attributes are by shard, in the order given."""

    def __init__(self, names: Iterable[str], call: Callable[[str], T]) -> None:
        self.futures: dict[str, Future[T]] = {name: Future() for name in names}
        self.warnings: dict[str, list[str]] = {}
        for name in self.futures:
            arguments = self._call, name, call
            threading.Thread(
                target=copy_context().run, args=arguments, name="conveyor-shard", daemon=True
            ).start()

    def _call(self, name: str, call: Callable[[str], T]) -> None:
        with collecting_warnings() as self.warnings[name]:
            try:
                self.futures[name].set_result(call(name))
            except BaseException as error:
                self.futures[name].set_exception(error)

    def results(self, seconds: float, failed_to: str, done: str) -> Op[dict[str, T]]:
        """Waits for every shard. An error reads "could not {failed_to} on ..." and "{done} on ..."."""
        started = time.monotonic()
        for limit in sorted({min(_REPORT_AFTER, seconds), seconds}):
            for future in self.futures.values():
                if not future.done():
                    yield Wait(max(0, started + limit - time.monotonic()), future)
            slow = [name for name, future in self.futures.items() if not future.done()]
            if slow and limit < seconds:
                logger.warning("still waiting to %s on %s", failed_to, ", ".join(slow))
        results: dict[str, T] = {}
        errors: dict[str, BaseException] = {}
        for name, future in self.futures.items():
            if not future.done():
                errors[name] = DatabaseUnavailable(
                    f"no reply in {seconds:.3g} s, so a write may yet commit"
                )
            elif error := future.exception():
                errors[name] = error
            else:
                results[name] = future.result()
        if errors:
            raise failure(failed_to, done, results, errors)
        return results


def failure(
    failed_to: str, done: str, results: dict[str, Any], errors: dict[str, BaseException]
) -> BaseException:
    if not results and all(isinstance(error, InvalidValue) for error in errors.values()):
        return next(iter(errors.values()))  # The input is at fault, and no shard is.
    lines = [f"could not {failed_to} on {len(errors)} of {len(errors) + len(results)} shards"]
    lines += [f"  {name}: {' '.join(str(error).split())}" for name, error in errors.items()]
    if results and done:
        lines.append(f"{done} on {', '.join(results)}.")
    are_away = all(isinstance(error, DatabaseUnavailable) for error in errors.values())
    return (ShardUnavailable if are_away else ShardError)("\n".join(lines), results, errors)
