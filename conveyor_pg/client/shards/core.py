"""What `Shards` does, as operations that only wait, so that either driver can run them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import datetime
from typing import Any

import msgspec

from conveyor_pg import _checks
from conveyor_pg._database import Database
from conveyor_pg._ops import Op, Statement, T, Wait, pauses, reports
from conveyor_pg._ops.pauses import idle
from conveyor_pg.client.shards.calls import Calls, logger
from conveyor_pg.client.shards.names import name_shards
from conveyor_pg.client.shards.warnings import merge_warnings
from conveyor_pg.errors import DatabaseUnavailable, InvalidValue, ShardError
from conveyor_pg.values.options import Duration
from conveyor_pg.values.pauses import Pause, Resumed
from conveyor_pg.values.status import RunningJob, Status
from conveyor_pg.values.target import Target

# However short a wait's timeout is, a shard has this long to reply.
_GRACE = 5.0
# Unlike the system identifier, a server's start time tells it from a copy that was made of it.
_IDENTIFY = Statement("select pg_postmaster_start_time(), current_database()::text", {})


class ShardSet:
    """The databases of a `Shards` or an `AsyncShards`, by name."""

    def __init__(self, databases: Sequence[Database], reply_timeout: Duration) -> None:
        if not databases:
            raise InvalidValue("give at least one store, as in Shards(Store(url_a), Store(url_b))")
        names = name_shards(
            [(each._url, getattr(each._schema, "name", None)) for each in databases]
        )
        self.databases = dict(zip(names, databases, strict=True))
        self.reply_timeout = _checks.seconds("reply_timeout", reply_timeout, at_least=0.001)
        self._resumes_under_way: dict[Future[Resumed], tuple[str, Target]] = {}
        self._identities: dict[str, object] = {}
        self._first_with: dict[object, str] = {}

    def start(self, operation: Callable[[str], Op[T]]) -> Calls[T]:
        """Starts the operation on every shard. It is given that shard's name."""
        return Calls(self.databases, lambda name: self.databases[name].run(operation(name)))

    def call(self, operation: Callable[[str], Op[T]]) -> Calls[T]:
        """`start`, but it fails where two URLs lead to one database, as a shard is probably missing."""

        def on_shard(name: str) -> Op[T]:
            if name not in self._identities:
                [row] = yield _IDENTIFY
                self._identities[name] = *row, self.databases[name].schema.name
            if (first := self._first_with.setdefault(self._identities[name], name)) != name:
                raise InvalidValue(f"it is the same database as {first}: give each shard once")
            return (yield from operation(name))

        return self.start(on_shard)

    def change(self, operation: Callable[[str], Op[T]]) -> Calls[T]:
        """`call`, for an operation that emits pause events."""
        return self.call(lambda name: self.databases[name].with_events(operation(name)))

    def _unanswered(self, target: Target) -> dict[Future[Resumed], str]:
        return {f: name for f, (name, of) in self._resumes_under_way.copy().items() if of == target}

    def _wait_for_resumes(self, resumes: dict[Future[Resumed], str], name: str) -> Op[None]:
        for resume in [resume for resume, shard in resumes.items() if shard == name]:
            yield Wait(self.reply_timeout, resume)
            if not resume.done():
                raise DatabaseUnavailable("an earlier resume has had no reply, and may yet commit")

    def pause(
        self,
        target: Target,
        reason: str | None,
        duration: Duration | None,
        until: datetime | None,
        hold: str,
        actor: str | None,
    ) -> Op[dict[str, Pause]]:
        def once() -> Op[Pause]:
            return pauses.pause(target, reason, duration, until, hold, actor)

        def on_shard(name: str) -> Op[Pause]:
            """A resume that we gave up on could still lift this pause, so it has to end first."""
            made = yield from once()
            if name not in earlier.values():
                return made
            yield from self._wait_for_resumes(earlier, name)
            return (yield from once())

        _check_arguments(once())
        earlier = self._unanswered(target)
        return (yield from self.finish_pause(self.change(on_shard)))

    def finish_pause(self, calls: Calls[T]) -> Op[dict[str, T]]:
        try:
            return (
                yield from self.wait_for_pauses(calls, self.reply_timeout, "The pause is in force")
            )
        except ShardError as error:
            error.add_note(
                "Jobs may still start on a shard that failed. It is safe to pause again."
            )
            raise

    def wait_for_pauses(self, calls: Calls[T], seconds: float, done: str) -> Op[dict[str, T]]:
        """Waits for the pauses, and logs the warnings that hold for the shards as a whole."""
        try:
            return (yield from calls.results(seconds, "pause", done))
        finally:
            for text in merge_warnings([calls.warnings.get(name, []) for name in self.databases]):
                logger.warning("%s", text)

    def resume(
        self,
        target: Target,
        reason: str | None,
        hold: str,
        force: bool,
        ramp: Duration | None,
        actor: str | None,
    ) -> Op[dict[str, Resumed]]:
        def once() -> Op[Resumed]:
            return pauses.resume(target, reason, hold, force, actor, ramp)

        def on_shard(name: str) -> Op[Resumed]:
            """Where the hold is already lifted, a second call must not skip a failed ordered job."""
            if target.group is not None and not force:
                yield from self._wait_for_resumes(earlier, name)
                held = yield from pauses.get_pauses(target)
                if (target, hold) not in [(Target.of(pause), pause.hold) for pause in held]:
                    return Resumed([], held)
            return (yield from once())

        _check_arguments(once())
        earlier = self._unanswered(target)
        calls = self.change(on_shard)
        for name, future in calls.futures.items():
            self._resumes_under_way[future] = name, target
            future.add_done_callback(self._resumes_under_way.pop)
        try:
            return (yield from calls.results(self.reply_timeout, "resume", "The resume is done"))
        except ShardError as error:
            error.add_note("A shard that failed may still be paused. It is safe to resume again.")
            raise

    def get_status(self, target: Target, groups: int, exact: bool) -> Op[dict[str, Status]]:
        _check_arguments(reports.get_status(target, groups, exact))
        calls = self.call(lambda _: reports.get_status(target, groups, exact))
        return (yield from calls.results(self.reply_timeout, "read the status", "It was read"))

    def time_to_reply(self, limit: float | None, waited: float = 0) -> float:
        return min(
            self.reply_timeout, self.reply_timeout if limit is None else max(limit - waited, _GRACE)
        )

    def wait_until_idle(
        self,
        target: Target,
        timeout: Duration | None,
        on_progress: idle.Progress | None = None,
        windows: dict[str, Pause] | None = None,
        started: float | None = None,
    ) -> Op[None]:
        limit = _checks.optional_seconds("timeout", timeout)
        # Two handlers' windows can open in another order on each shard, so one says which was first.
        arbiter = min(self.databases)

        def look(waited: float) -> Op[list[RunningJob]]:
            def on_shard(name: str) -> Op[tuple[list[RunningJob], set[str]]]:
                running = yield from idle.get_running(target, time.monotonic() - watched_since)
                window = windows[name] if windows and name == arbiter else None
                return running, (yield from idle.not_waited_for(window))

            calls = self.call(on_shard)
            seen = yield from calls.results(
                self.time_to_reply(limit, waited), "look for running jobs", ""
            )
            found: list[RunningJob] = [
                idle.RunningOnShard(*msgspec.structs.astuple(job), shard=name)
                for name, (running, _) in seen.items()
                for job in idle.without(seen[arbiter][1], running)
            ]
            return sorted(
                found, key=lambda job: job.started_at.timestamp() if job.started_at else 0
            )

        watched_since = time.monotonic()
        yield from idle.wait_until_none(look, limit, on_progress, started)


class Window:
    """A pause of every shard under one hold of its own, and the wait until its jobs have stopped."""

    def __init__(self, shards: ShardSet, target: Target) -> None:
        self._shards, self._target, self._hold = shards, target, idle.new_hold()

    def open(self, reason: str | None, timeout: Duration | None) -> Op[dict[str, Pause]]:
        shards, started = self._shards, time.monotonic()
        limit = _checks.optional_seconds("timeout", timeout)
        _check_arguments(pauses.pause(self._target, reason))
        self._pausing = shards.change(lambda _: pauses.pause(self._target, reason, hold=self._hold))
        try:
            taken = yield from shards.wait_for_pauses(
                self._pausing, shards.time_to_reply(limit), ""
            )
            yield from shards.wait_until_idle(self._target, limit, windows=taken, started=started)
        except GeneratorExit:
            raise
        except BaseException as error:  # A pause that raised may still have committed.
            error.add_note("conveyor-pg: the block did not run.")
            yield from self._lift(error, shards.time_to_reply(0))
            raise
        return taken

    def close(self, error: BaseException | None, resume_on_error: bool) -> Op[None]:
        if error is not None and not resume_on_error:
            error.add_note(self._how_to_lift("stays paused on every shard"))
        else:
            yield from self._lift(error, self._shards.reply_timeout)

    def _lift(self, error: BaseException | None, seconds: float) -> Op[None]:
        def on_shard(name: str) -> Op[Resumed]:
            """A pause that commits late is lifted too, if this process is still running by then."""
            while not (pausing := self._pausing.futures[name]).done():
                yield Wait(60, pausing)
            resume = pauses.resume(self._target, hold=self._hold)
            return (yield from self._shards.databases[name].with_events(resume))

        calls = self._shards.start(on_shard)
        try:
            yield from calls.results(seconds, "resume", "The resume is done")
        except BaseException as failure:
            left = [name for name, f in calls.futures.items() if not f.done() or f.exception()]
            note = self._how_to_lift(
                f"may still be paused on {', '.join(left)}, and on no other shard"
            )
            if error is not None and isinstance(failure, ShardError):
                error.add_note(note)
                return
            if left:
                failure.add_note(note)
            raise
        if error is not None:
            error.add_note("conveyor-pg: the block's pause has been lifted on every shard.")

    def _how_to_lift(self, state: str) -> str:
        return (
            f"conveyor-pg: {self._target} {state}. To resume, run this with each such shard's --url: "
            f"{self._target.resume_command(self._hold)}"
        )


def _check_arguments(op: Op[Any]) -> None:
    """An operation checks its arguments before its first step, so bad input reaches no shard."""
    next(op)
