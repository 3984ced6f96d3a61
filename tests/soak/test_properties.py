"""Seeded property tests: the database against a simple model, payloads, and durations."""

import json
from dataclasses import dataclass
from datetime import timedelta

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from conveyor_pg import InvalidValue, NewJob, _checks
from conveyor_pg._ops import claim as claiming
from conveyor_pg._ops import workers as leasing

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
QUEUES, NAMES = ["q", "r"], ["a", "b", "c"]
WORKERS = {"all": ("q", None), "some": ("q", ["a", "c"]), "other": ("r", None)}
targets = st.tuples(
    st.sampled_from(["q", "q", "r", "__all__"]),
    st.sampled_from([*NAMES, *NAMES, "__all__"]),
    st.sampled_from(["default", "deploy"]),
)


@dataclass
class ModelJob:
    queue: str
    name: str
    priority: int
    state: str = "waiting"
    attempt: int = 0
    stalls: int = 0
    owner: tuple | None = None  # the worker, and the claim's number


@pytest.mark.slow
def test_the_database_behaves_like_the_model(sync_app, sql):
    store = sync_app.store
    run = store._database.run
    leases = {
        w: leasing.Lease(w, queue, names, "host", 1, 9, 3600)
        for w, (queue, names) in WORKERS.items()
    }

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            sql("delete from conveyor.jobs; delete from paused_job_names")
            run(leasing.renew_leases(list(leases.values())))
            self.jobs, self.pauses, self.claims, self.cursors = {}, set(), [], {}

        @rule(
            queue=st.sampled_from(["q", "q", "r"]),
            batch=st.lists(
                st.tuples(st.sampled_from(NAMES), st.integers(-1, 1)), min_size=1, max_size=8
            ),
        )
        def add(self, queue, batch):
            news = [
                NewJob(name, priority=p, max_attempts=2, max_stalls=2, backoff=0)
                for name, p in batch
            ]
            for job in sync_app.queue(queue).add_bulk(news):
                self.jobs[job.id] = ModelJob(queue, job.name, job.priority)

        @rule(target_=targets, by_sql=st.booleans())
        def pause(self, target_, by_sql):
            if by_sql:
                sql("insert into paused_job_names values (%s, %s, %s)", *target_)
            else:
                store.pause_job_name(*target_[:2], hold=target_[2])
            self.pauses.add(target_)

        @precondition(lambda self: self.pauses)
        @rule(data=st.data(), force=st.booleans())
        def resume(self, data, force):
            chosen = data.draw(st.sampled_from(sorted(self.pauses)))
            lifted = {p for p in self.pauses if p == chosen or (force and p[:2] == chosen[:2])}
            assert len(
                store.resume_job_name(*chosen[:2], hold=chosen[2], force=force).lifted
            ) == len(lifted)
            self.pauses -= lifted

        def is_held(self, job):
            return any(
                q in (job.queue, "__all__") and n in (job.name, "__all__")
                for q, n, _ in self.pauses
            )

        @rule(
            worker=st.sampled_from(list(WORKERS)),
            slots=st.integers(1, 5),
            keep_cursor=st.booleans(),
        )
        def claim(self, worker, slots, keep_cursor):
            queue, names = WORKERS[worker]
            cursor = self.cursors.get(worker) if keep_cursor else None
            if cursor is None:
                self.promote(queue)
            runnable = sorted(
                (job.priority, job_id)
                for job_id, job in self.jobs.items()
                if (job.queue, job.state) == (queue, "waiting")
                and job.name in (names or NAMES)
                and not self.is_held(job)
            )
            claims = run(claiming.fetch_next_jobs(leases[worker], [], slots, cursor)).claims
            got = [(claim.priority, claim.id) for claim in claims]
            # A cursor may reorder equals, and nothing else.
            assert set(got) <= set(runnable) and len(set(got)) == len(got)
            assert [p for p, _ in got] == [p for p, _ in runnable[:slots]]
            assert cursor is not None or got == runnable[:slots]
            for claim in claims:
                job = self.jobs[claim.id]
                job.state, job.attempt, job.owner = "active", job.attempt + 1, (worker, claim.claim)
                self.claims.append((worker, claim))
                self.cursors[worker] = claim

        @precondition(lambda self: self.claims)
        @rule(data=st.data(), ending=st.sampled_from(["completed", "error", "waiting"]))
        def report(self, data, ending):
            """Any claim ever made may report, however stale, and more than once."""
            worker, claim = data.draw(st.sampled_from(self.claims))
            error = {"type": "E", "message": ""} if ending == "error" else None
            state = ("failed" if claim.attempt == 2 else "delayed") if error else ending
            outcome = claiming.Outcome(claim.id, claim.claim, state, error=error)
            run(claiming.fetch_next_jobs(leases[worker], [outcome], 0, claim))
            job = self.jobs[claim.id]
            if (job.state, job.owner) == ("active", (worker, claim.claim)):
                job.state, job.attempt = state, job.attempt - (state == "waiting")
            if state != "completed":
                self.promote(WORKERS[worker][0])

        def promote(self, queue):
            for job in self.jobs.values():
                if (job.queue, job.state) == (queue, "delayed"):
                    job.state = "waiting"

        @rule(worker=st.sampled_from(list(WORKERS)))
        def lose_and_rescue(self, worker):
            run(leasing.retire_worker(leases[worker]))
            run(leasing.rescue_jobs(WORKERS[worker][0], observed=0))
            run(leasing.renew_leases([leases[worker]]))
            for job in self.jobs.values():
                if job.state == "active" and job.owner[0] == worker:
                    job.stalls += 1
                    job.state = "failed" if job.stalls == 2 else "waiting"
                    job.attempt -= job.state == "waiting"

        @invariant()
        def tables_match(self):
            assert sql("select id, state, attempt, stalls from conveyor.jobs order by id") == [
                (job_id, job.state, job.attempt, job.stalls) for job_id, job in self.jobs.items()
            ]
            held = sum(job.state == "waiting" and self.is_held(job) for job in self.jobs.values())
            assert sql.value("select coalesce(sum(held), 0) from conveyor.backlog") == held

    run_state_machine_as_test(
        Machine, settings=settings(SEEDED, max_examples=60, stateful_step_count=40)
    )


any_text = st.text(st.characters(exclude_categories=()), max_size=20)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(any_text, inner, max_size=4),
    max_leaves=12,
)


def canonical(value):
    """Tells 1 from 1.0 and True, but not key order or the sign of zero."""
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items()}
    return [canonical(item) for item in value] if isinstance(value, list) else (type(value), value)


@pytest.mark.slow
def test_a_payload_comes_back_equal_or_postgresql_could_not_have_held_it(sync_app, sql):
    queue = sync_app.queue()

    @settings(SEEDED, max_examples=400)
    @given(json_values)
    def check(value):
        try:
            job = queue.add("a", value)
        except InvalidValue:
            with pytest.raises((psycopg.DataError, UnicodeError)):
                sql("select %s::jsonb", json.dumps(value, ensure_ascii=False))
        else:
            assert canonical(queue.get_job(job.id).data) == canonical(value)

    check()


@SEEDED
@given(
    st.lists(st.integers(0, 999), min_size=5, max_size=5), st.sampled_from(["", " "]), st.booleans()
)
def test_a_duration_means_the_same_in_every_form(amounts, gap, is_wordy):
    units = ["days", "hours", "minutes", "seconds", "milliseconds"]
    expected = timedelta(**dict(zip(units, amounts, strict=True)))
    spellings = units if is_wordy else ["d", "H", "m", "s", "ms"]
    text = "in " * is_wordy + gap.join(
        f"{n}{gap}{unit}" for n, unit in zip(amounts, spellings, strict=True)
    )
    for form in (text, expected, expected.total_seconds(), f"{expected.total_seconds():f}"):
        assert _checks.seconds("delay", form) == pytest.approx(expected.total_seconds())


@SEEDED
@given(st.text("0123456789.-e smhdin", max_size=12) | st.floats() | st.integers())
def test_a_duration_is_in_range_or_refused_by_name(value):
    try:
        assert 0 <= _checks.seconds("delay", value) <= _checks.MAX_SECONDS
    except InvalidValue as error:
        assert str(error).startswith("delay ")


@pytest.mark.parametrize(
    "text", ["-5m", "5 months", "1h-30m", "1,5s", "1..5s", "m", "", "1e3s", "1h 30"]
)
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(InvalidValue, match="not a duration"):
        _checks.seconds("delay", text)
