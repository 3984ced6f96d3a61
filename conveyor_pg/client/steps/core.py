"""The logic of steps, written once as coroutines. For `Steps`, nothing that they await ever suspends."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from time import monotonic
from typing import Any, Literal, NoReturn

import msgspec

from conveyor_pg import _checks
from conveyor_pg._ops import Op, T, enqueue, steps
from conveyor_pg._ops.steps import Request, Stored
from conveyor_pg.client.steps import children
from conveyor_pg.client.steps.journal import Journal
from conveyor_pg.client.steps.results import ResultType, result_type_of
from conveyor_pg.errors import DatabaseError, InvalidValue, SignalTimeout
from conveyor_pg.values.directives import Unrecoverable
from conveyor_pg.values.job import Job, current_job
from conveyor_pg.values.options import Duration, NewJob
from conveyor_pg.values.steps import StepKind, Suspended

# The reply to one step's write also says whether the next may begin, and is trusted for this long.
_FRESH_SECONDS = 0.01
_SLOW_REPLY_SECONDS = 0.5  # A slower one may have lain unread while the worker was frozen.
_TRANSACTION_ENDED, _CLAIM_ENDED = "2D000", "55000"

_enclosing_step: ContextVar[tuple[Journal, str] | None] = ContextVar("step", default=None)


class BaseSteps:
    def __init__(self, job: Job[Any] | None = None, *, pausable: bool = False) -> None:
        job = current_job.get() if job is None else job
        if job is not None and not isinstance(job, Job):
            raise _checks.wrong_type("job", "the Job that the handler was given", job)
        if job is None or job._channel is None:
            raise InvalidValue(
                "steps need a running job: use them in a handler, or in a task that a worker "
                "has called. In a test, pass conveyor_pg.testing.make_job(...)"
            )
        self._job, self._channel = job, job._worker()
        self._is_pausable = _checks.flag("pausable", pausable)
        self._journal: Journal = self._channel.journal or Journal()
        self._channel.journal = self._journal

    async def _send(self, request: bytes) -> bytes:
        raise NotImplementedError

    async def _finish_call(self, function: object, returned: Any) -> Any:
        raise NotImplementedError

    async def _run_on(self, connection: object, op: Op[T]) -> T:
        raise NotImplementedError

    async def _load(self) -> None:
        await self._ask(Request(loads=True))

    async def _let_others_finish(self) -> None:
        """Returns once no other step of this job is under way."""

    async def _run(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        connection: object,
        result_type: Any,
    ) -> Any:
        if not callable(function):
            raise _checks.wrong_type("a step's function", "the function itself, uncalled", function)
        kind = result_type_of(function, result_type)
        journal = self._journal
        stored = await self._begin("run", name)
        if not journal.schema:  # The job is a test's, and is in no database.
            connection = None
        if stored is None:
            with journal.working_on(name):
                if await self._may_go_on():
                    stored = await self._perform(name, function, args, kwargs, connection, kind)
        if stored is None:
            await self._suspend("yield")
        assert stored is not None
        return kind.decode(f"the result of the step {name!r}", stored.result)

    async def _perform(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        connection: object,
        kind: ResultType,
    ) -> Stored | None:
        """Calls the function and records its result. None means that the attempt is over."""
        journal = self._journal
        journal.reserve(name)
        token = _enclosing_step.set((journal, name))
        try:
            if connection is not None:
                began_in = await self._run_on(connection, steps.get_transaction_id())
            value = await self._finish_call(function, function(*args, **kwargs))
        except BaseException:
            journal.release(name)
            raise
        finally:
            _enclosing_step.reset(token)
        result = kind.encode(f"the result of the step {name!r}", value)
        journal.reserve(name, len(result))
        if connection is None:
            is_saved = await self._ask(Request("run", name, msgspec.Raw(result), writes=True))
        else:
            is_saved = await self._save_on(connection, name, result, began_in)
        if not is_saved:
            return None
        journal.keep(stored := Stored(0, "run", name, msgspec.Raw(result)))
        return stored

    async def _save_on(self, connection: object, name: str, result: bytes, began_in: str) -> bool:
        op = steps.save_step(self._job.id, self._journal.claim, name, result, began_in)
        try:
            await self._run_on(connection, op)
        except DatabaseError as error:
            if error.sqlstate == _TRANSACTION_ENDED:
                raise Unrecoverable(
                    f"the function of the step {name!r} committed or rolled back its connection, so "
                    "a retry could repeat its writes. Commit after steps.run has returned"
                ) from None
            if error.sqlstate != _CLAIM_ENDED:
                raise
            return False
        self._journal.checked_at[True] = 0.0  # This write has not looked for a pause.
        return True

    async def _sleep(self, name: str, duration: Duration) -> None:
        await self._wait("sleep", name, _checks.seconds("duration", duration))

    async def _wait_for(self, name: str, timeout: Duration | None, data_type: Any) -> Any:
        kind = result_type_of(None, data_type)
        stored = await self._wait("signal", name, _checks.optional_seconds("timeout", timeout))
        if stored.has_timed_out:
            raise SignalTimeout(f"job {self._job.id} got no signal {name!r} within its timeout")
        return kind.decode(f"the data of the signal {name!r}", stored.result)

    async def _wait(self, kind: StepKind, name: str, seconds: float | None) -> Stored:
        """Returns the step if it has finished, and otherwise suspends the job."""
        journal = self._journal
        stored = await self._begin(kind, name)
        if stored is not None and stored.is_finished:
            return stored
        if stored is None:
            journal.reserve(name)
        with journal.working_on(name):
            is_saved = await self._ask(Request(kind, name, seconds=seconds, writes=True))
        if not (is_saved and journal.stored[kind, name].is_finished):
            await self._suspend("wait" if is_saved else "yield")
        return journal.stored[kind, name]

    async def _children(self, name: str, jobs: Iterable[NewJob], on_failure: str) -> list[Any]:
        if on_failure not in ("fail", "ignore"):
            raise InvalidValue(f"on_child_failure must be 'fail' or 'ignore', not {on_failure!r}")
        journal, given = self._journal, children.read_given(jobs)
        stored = await self._begin("children", name)
        if not (journal.schema or given):  # The job is a test's, and is in no database.
            return []
        if journal.children is None:
            journal.children = {child.id: child for child in self._job.children}
        if stored is None or not stored.is_finished:
            with journal.working_on(name):
                if stored is None:
                    stored = await self._add_children(name, given)
                else:
                    stored = await self._ask_for_children(name, None)
            if stored is not None and not stored.is_finished:
                await self._suspend("wait")
            # Children that have finished since this attempt began are loaded by the next.
            if stored is None or not children.are_loaded(stored, journal.children):
                await self._suspend("yield")
        assert stored is not None
        if not journal.schema:
            return children.read_test_results(stored, given)
        ignore = on_failure == "ignore"
        return children.read_results(self._job, stored, journal.children, given, ignore)

    async def _add_children(self, name: str, given: list[NewJob]) -> Stored | None:
        if not await self._may_go_on():
            return None
        self._journal.reserve(name)
        middleware = getattr(self._channel, "middleware", ()) if given else ()
        with enqueue.around_add(middleware, self._job.queue_name, given) as meta:
            chunks = enqueue.encode_children(self._job, given, meta)
            self._journal.reserve_children(name, len(given))
            return await self._ask_for_children(name, chunks)

    async def _ask_for_children(self, name: str, chunks: str | None) -> Stored | None:
        """None means that the attempt is over, or that the job has been cancelled."""
        request = Request("children", name, msgspec.Raw(steps.encode(chunks)), writes=True)
        is_saved = await self._ask(request)
        return self._journal.stored.get(("children", name)) if is_saved else None

    async def _begin(self, kind: StepKind, name: str) -> Stored | None:
        """Returns what is on record of a step."""
        journal = self._journal
        _checks.name("a step's name", name)
        if (enclosing := _enclosing_step.get()) and enclosing[0] is journal:
            raise InvalidValue(
                f"the step {name!r} is inside the step {enclosing[1]!r}, whose function a replay "
                "would not call. Call both from the handler"
            )
        if journal.suspension is not None:
            raise Suspended
        journal.use(name)
        if not journal.claim:
            with journal.working_on(name):
                await self._load()
            if not journal.claim:
                await self._suspend("yield")
        return journal.stored.get((kind, name))

    async def _may_go_on(self) -> bool:
        """Whether a new step may begin, given pauses, a shutdown and any request to stop."""
        journal = self._journal
        if monotonic() > journal.checked_at[self._is_pausable] + _FRESH_SECONDS:
            await self._ask(Request())
        return not (journal.must_yield or self._job.should_stop)

    async def _ask(self, request: Request) -> bool:
        """Returns False if the attempt is over."""
        journal = self._journal
        request.pausable, asked_at = self._is_pausable, monotonic()
        reply = steps.decode_reply(await self._send(steps.encode(request)))
        if reply.error is not None:
            raise DatabaseError(reply.error)
        for step in reply.steps or ():
            if not (request.loads and (step.kind, step.name) in journal.stored):
                journal.keep(step)
        journal.must_yield |= reply.must_yield or reply.is_lost
        checked_at = min(monotonic(), asked_at + _SLOW_REPLY_SECONDS)
        journal.checked_at[False] = journal.checked_at[self._is_pausable] = checked_at
        if request.loads and not reply.is_lost:
            journal.claim, journal.schema = reply.claim, reply.schema
        return not reply.is_lost

    async def _suspend(self, how: Literal["wait", "yield"]) -> NoReturn:
        journal = self._journal
        journal.must_yield |= how == "yield"
        journal.has_work_left |= how == "yield"
        await self._let_others_finish()
        journal.suspension = "yield" if journal.has_work_left else "wait"
        raise Suspended
