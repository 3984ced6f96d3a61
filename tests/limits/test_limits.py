"""Limits, canaries and ramps."""

import json
import time
from datetime import timedelta

import pytest

from conveyor_pg import NewJob
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_for_state, wait_until_asleep

WORKER = """
    spans = open("spans", "a", buffering=1)
    async def handle(job):
        began = time.monotonic()
        await asyncio.sleep(job.data or 0)
        spans.write(f"{job.name} {began} {time.monotonic()}\\n")
    worker = Worker("q", handle, store=Store(), concurrency=20, poll_interval=60)
"""


@pytest.fixture
def four_processes(sync_app, spawn):
    for _ in range(4):
        spawn(WORKER)
    wait_for(lambda: len(sync_app.store.get_workers()) == 4, 60)


def most_at_once(spans):
    level = peak = 0
    for _, step in sorted([(began, 1) for began, _ in spans] + [(ended, -1) for _, ended in spans]):
        peak = max(peak, level := level + step)
    return peak


@pytest.mark.slow
def test_four_processes_never_pass_a_concurrency_limit_and_do_reach_it(
    sync_app, four_processes, tmp_path
):
    queue = sync_app.queue()
    queue.set_limit(concurrency=12)
    queue.set_limit("a", concurrency=3)
    queue.add_bulk([NewJob(name, 0.005 + n % 4 / 200) for n in range(300) for name in "abb"])
    wait_for(lambda: queue.get_job_counts()["completed"] == 900, 60)
    rows = [line.split() for line in (tmp_path / "spans").read_text().splitlines()]
    assert most_at_once([(float(a), float(b)) for name, a, b in rows if name == "a"]) == 3
    assert most_at_once([(float(a), float(b)) for _, a, b in rows]) == 12


@pytest.mark.parametrize("rate, count, seconds", [("500/s", 500, 1), ("20/2s", 20, 2)])
@pytest.mark.slow
def test_four_processes_never_pass_a_rate_and_use_it(
    sync_app, four_processes, sql, rate, count, seconds
):
    queue, total = sync_app.queue(), count * 4 // seconds
    queue.set_limit("a", rate=rate)

    def share_used():
        sql("delete from conveyor.jobs")
        queue.add_bulk([NewJob("a")] * total)
        wait_for(lambda: queue.get_job_counts()["completed"] == total, 60, 0.2)
        starts = [at for (at,) in sql("select started_at from conveyor.jobs order by 1")]
        assert all(
            b - a >= timedelta(seconds=seconds)
            for a, b in zip(starts, starts[count:], strict=False)
        )
        return (total - 1) / (starts[-1] - starts[0]).total_seconds() / (count / seconds)

    # The ceiling holds on every run. A loaded machine lowers the share, but not for long or to this.
    assert any(share_used() >= 0.5 for _ in range(8))


def test_a_rate_that_gains_a_token_during_a_claim_still_says_when_to_ask_again(sync_app, sql):
    sync_app.queue().set_limit("a", rate="500/s")
    wait = """select wait from conveyor.charge_gates(
                'q', conveyor.gates('q', '{a}', now()), '{a}', null, now() + interval '5 ms')"""
    assert sql.value(wait) == 0.01


@pytest.mark.slow
def test_a_limited_backlog_holds_up_no_other_name_and_its_worker_sleeps(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    queue.set_limit("slow", rate="1/h")
    queue.add_bulk([NewJob("slow")] * 20_000 + [NewJob("free", priority=n % 2) for n in range(50)])
    sync_app.worker(handler, concurrency=5)
    wait_for(lambda: len(handler.jobs) == 51)
    assert handler.names.count("slow") == 1
    wait_until_asleep(sql)
    last_call = """select query_start from pg_stat_activity
                   where datname = current_database() and query like 'call conveyor%'"""
    calls = set()
    stays(lambda: calls.update(sql(last_call)) or len(calls) <= 4, 1)


def test_limited_and_free_names_keep_one_order(sync_app):
    queue, ran = sync_app.queue(), []

    async def handler(job):
        ran.append(job.id)

    queue.set_limit("a", concurrency=50)
    queue.set_limit("b", concurrency=50)
    jobs = queue.add_bulk([NewJob("abc"[n * n % 7 % 3], priority=n % 3) for n in range(200)])
    sync_app.worker(handler, concurrency=7)
    wait_for(lambda: len(ran) == 200)
    assert ran == [job.id for job in sorted(jobs, key=lambda job: (job.priority, job.id))]


@pytest.mark.parametrize("by", ["python", "psql", "cli"])
@pytest.mark.slow
def test_a_change_of_limit_applies_at_once(app, queue, psql, cli, by):
    set_to, clear = {
        "python": (lambda n: queue.set_limit("a", concurrency=n), lambda: queue.clear_limit("a")),
        "psql": (
            lambda n: psql(f"""insert into conveyor.limits values ('q', 'a', {n})
                               on conflict (queue_name, job_name) do update set concurrency = {n}"""),
            lambda: psql("delete from conveyor.limits"),
        ),
        "cli": (
            lambda n: cli("limit", "q", "--job-name", "a", "--concurrency", n),
            lambda: cli("limit", "q", "--job-name", "a", "--clear"),
        ),
    }[by]
    handler, heard = Recorder(is_open=False), []
    queue.events.on("limit", lambda event: heard.append(event.detail))
    jobs = queue.add_bulk([NewJob("a")] * 9)
    set_to(1)
    app.worker(handler, concurrency=8)
    wait_for(lambda: handler.jobs)
    stays(lambda: len(handler.jobs) == 1)
    assert "1 at once" in queue.explain(jobs[-1].id).text
    set_to(3)
    wait_for(lambda: len(handler.jobs) == 3, PROMPTLY)
    assert [(limit.job_name, limit.concurrency, limit.rate) for limit in queue.get_limits()] == [
        ("a", 3, None)
    ]
    clear()
    wait_for(lambda: len(handler.jobs) == 8, PROMPTLY)
    wait_for(lambda: heard == ["concurrency 1", "concurrency 3", "cleared"])


@pytest.mark.parametrize("finisher", ["paused", "paused from outside", "busy with another name"])
def test_room_that_one_worker_cannot_use_wakes_another(sync_app, sql, finisher):
    queue, first, second, other = (
        sync_app.queue(),
        Recorder(is_open=False),
        Recorder(),
        Recorder(is_open=False),
    )
    queue.set_limit("a", concurrency=1)
    queue.add("a")
    worker = sync_app.worker({"a": first, "b": other})
    sync_app.cleanup.callback(other.gate.set)
    wait_for(lambda: first.jobs)
    queue.add_bulk([NewJob("b"), NewJob("a")])
    sync_app.worker({"a": second}, store=sync_app.new_store())
    if finisher == "paused":
        worker.pause()
    elif finisher == "paused from outside":
        sync_app.store.pause_worker(worker.id)
    wait_until_asleep(sql)
    first.gate.set()
    wait_for(lambda: second.jobs, PROMPTLY)


def test_a_console_that_edits_a_limit_blocks_no_claim(sync_app, console):
    queue = sync_app.queue()
    queue.set_limit(rate="1000/s")
    console("update conveyor.limits set rate = '1/h'")
    sync_app.worker(Recorder())
    for _ in range(3):
        wait_for_state(queue, queue.add("a"), "completed", PROMPTLY)


def test_a_bad_limit_is_refused(queue, psql):
    for rate in (
        "100",
        "0/s",
        "-1/s",
        "1.5/s",
        "5/ms",
        "5/0s",
        "fast",
        "5/months",
        "1/99999999999s",
    ):
        with pytest.raises(ValueError, match="is not a rate"):
            queue.set_limit(rate=rate)
    with pytest.raises(ValueError, match="a concurrency, a rate, or both"):
        queue.set_limit()
    assert "one queue" in psql("insert into conveyor.limits values ('__all__', 'a', 1)").stderr
    assert queue.get_limits() == [] and queue.set_limit(rate="600 / Minute").rate == "600 / minute"


@pytest.mark.parametrize("by", ["python", "psql", "cli"])
@pytest.mark.slow
def test_a_canary_lets_exactly_those_jobs_through_once(app, queue, psql, cli, sql, by):
    ran = []
    queue.pause("a")
    jobs = queue.add_bulk([NewJob("a", backoff=0)] * 10)
    for _ in range(2):
        app.worker(lambda job: ran.append(job.id) or 1 / 0, concurrency=5, store=app.new_store())
    wait_until_asleep(sql)
    ids = {
        "python": lambda: queue.canary(3, "a"),
        "psql": lambda: [
            int(line) for line in psql("select conveyor.canary('q', 3, 'a')").stdout.split()
        ],
        "cli": lambda: json.loads(cli("canary", "q", 3, "--job-name", "a", "--json").stdout)[
            "job_ids"
        ],
    }[by]()
    assert ids == [job.id for job in jobs[:3]]
    wait_for(lambda: len(ran) == 3, PROMPTLY)
    stays(lambda: sorted(ran) == ids)
    entry = queue.get_pause_history()[-1]
    assert queue.is_paused("a") and (entry.action, entry.detail[-7:]) == ("canary", "1, 2, 3")
    assert queue.canary(2, "a") == [4, 5]


def test_a_canary_gets_past_no_other_pause(sync_app):
    queue, handler = sync_app.queue(), Recorder()
    _, free, _ = queue.add_bulk([NewJob("held"), NewJob("free"), NewJob("held")])
    with pytest.raises(ValueError, match="no pause holds"):
        queue.canary(1)
    queue.pause()
    queue.pause("held")
    with pytest.raises(ValueError, match="one pause only"):
        queue.canary(1, "held")
    assert queue.canary(5) == [free.id]
    sync_app.store.pause_all()  # after the pass was given
    sync_app.worker(handler)
    stays(lambda: not handler.jobs)
    sync_app.store.resume_all()
    wait_for(lambda: handler.ids == [free.id], PROMPTLY)


def test_an_unused_pass_dies_with_its_pause(sync_app):
    queue, handler = sync_app.queue(), Recorder()
    queue.add("a")
    queue.pause()
    queue.canary(1)
    queue.resume()
    queue.pause()
    sync_app.worker(handler)
    stays(lambda: not handler.jobs)


@pytest.mark.parametrize("by", ["python", "psql", "cli"])
@pytest.mark.slow
def test_a_ramp_starts_slowly_survives_a_restart_and_ends(sync_app, sql, psql, cli, by):
    queue, handler = sync_app.queue(), Recorder()
    queue.pause("a")
    jobs = queue.add_bulk([NewJob("a")] * 3000 + [NewJob("free")])
    {
        "python": lambda: queue.resume("a", ramp="2s"),
        "psql": lambda: psql("select conveyor.resume('q', 'a', ramp => '2 s')"),
        "cli": lambda: cli("resume", "q", "--job-name", "a", "--ramp", "2s"),
    }[by]()
    assert "ramping up" in queue.explain(jobs[0].id).text and "Ramps" in cli("status").stdout
    with sync_app.worker(handler, concurrency=50, start=False):
        wait_for_state(queue, jobs[-1], "completed")
    sync_app.worker(handler, concurrency=50, store=sync_app.new_store())
    wait_for(lambda: queue.get_job_counts()["completed"] == 3001)
    early = """select count(*) from conveyor.jobs where name = 'a'
               and started_at < (select min(started_at) from conveyor.jobs) + %s * interval '1 s'"""
    # The rate is 10,000 ** (t / 2 s), and these are its integrals.
    assert sql.value(early, 0.5) <= 6 and sql.value(early, 1) <= 45 and sql.value(early, 1.5) <= 450
    assert [change.action for change in queue.get_pause_history()] == ["paused", "resumed", "ramp"]
    wait_for(lambda: not sync_app.store.get_status().ramps)


def test_a_ramp_rises_to_the_standing_limit_and_a_new_pause_stops_it(sync_app, sql):
    store, queue = sync_app.store, sync_app.queue()
    queue.add("a")
    queue.set_limit(rate="100/s")
    store.pause_all("a")
    store.resume_all("a", ramp="1h")
    for elapsed, expected in [("0", 1), ("30 min", 10), ("59 min 50 s", 99)]:
        sql("update conveyor.ramps set started_at = now() - %s::interval", elapsed)
        assert round(store.get_status().ramps[0].per_second) == expected
    queue.pause("unrelated")
    assert store.get_status().ramps
    queue.pause("a")
    assert store.get_status().ramps == []


def test_a_ramps_time_is_not_spent_under_another_hold(sync_app):
    queue = sync_app.queue()
    sync_app.worker(Recorder(), poll_interval=0.05)
    queue.pause("a")
    queue.pause("a", hold="deploy")
    queue.resume("a", ramp=0.2)
    time.sleep(0.3)
    assert sync_app.store.get_status().ramps[0].started_at is None
    queue.resume("a", hold="deploy")
    wait_for(lambda: not sync_app.store.get_status().ramps)


def test_room_under_a_queues_limit_passes_between_workers_of_different_names(sync_app, sql):
    queue, first, second = sync_app.queue(), Recorder(is_open=False), Recorder()
    queue.set_limit(concurrency=1)
    queue.add_bulk([NewJob("x"), NewJob("y")])
    sync_app.cleanup.callback(first.gate.set)
    sync_app.worker({"x": first})
    wait_for(lambda: first.jobs)
    sync_app.worker({"y": second}, store=sync_app.new_store())
    wait_until_asleep(sql)
    first.gate.set()
    wait_for(lambda: second.jobs, PROMPTLY)


@pytest.mark.parametrize("limit", [{"concurrency": 2}, {"rate": "200/s"}], ids=str)
@pytest.mark.parametrize("priority", [-10, 10])
@pytest.mark.slow
def test_order_holds_across_workers_that_share_a_queues_limit(sync_app, limit, priority):
    """The second worker's job is either more urgent than the backlog, or older than most of it."""
    queue, bulk, other = sync_app.queue(), Recorder(), Recorder()
    queue.set_limit(**limit)
    queue.pause()
    queue.add_bulk([NewJob("bulk", priority=10)] * 20)
    if priority == 10:
        queue.add("other", priority=priority)
    queue.add_bulk([NewJob("bulk", priority=10)] * 20_000)
    sync_app.worker({"bulk": lambda job: bulk(job) or time.sleep(0.005)}, concurrency=10)
    sync_app.worker({"other": other}, store=sync_app.new_store(), concurrency=10)
    queue.resume()
    wait_for(lambda: bulk.jobs)
    if priority == -10:
        queue.add("other", priority=priority)
    wait_for(lambda: other.jobs)
    passed = len(bulk.jobs)
    wait_for(lambda: len(bulk.jobs) > passed + 20)  # The first worker gets the room back.
    assert passed < 2000


def test_many_names_that_reach_their_limits_at_once_fill_every_slot_in_order(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder(is_open=False)
    names = [f"tenant-{n:02}" for n in range(30)]
    jobs = queue.add_bulk([NewJob(name) for name in names for _ in range(50)])
    sql("insert into conveyor.limits select 'q', unnest(%s::text[]), 2", names)
    sync_app.worker(handler, concurrency=20)
    wait_for(lambda: len(handler.jobs) == 20)
    assert sorted(handler.ids) == [job.id for n in range(10) for job in jobs[50 * n : 50 * n + 2]]
    assert sql.value("select count(distinct started_at) from conveyor.jobs") == 1


@pytest.mark.parametrize("by", ["python", "sql", "cli"])
@pytest.mark.slow
def test_a_change_to_a_limit_keeps_what_is_left_out_and_none_clears(sync_app, sql, cli, by):
    queue = sync_app.queue()
    change = {
        "python": lambda name, value: queue.set_limit(**{name: value}),
        "sql": lambda name, value: sql(f"select conveyor.set_limit('q', {name} => %s)", value),
        "cli": lambda name, value: cli("limit", "q", f"--{name}", value),
    }[by]
    queue.set_limit(rate="10/s")
    for name, value, left in [
        ("concurrency", 3, [(3, "10/s")]),
        ("rate", None, [(3, None)]),
        ("concurrency", None, []),
    ]:
        change(name, value)
        assert [(each.concurrency, each.rate) for each in queue.get_limits()] == left
    assert queue.set_limit(rate=None).rate is None and queue.get_limits() == []
    assert [change.detail for change in queue.get_pause_history()][-2:] == [
        "concurrency 3",
        "cleared",
    ]


def test_a_rate_is_read_as_people_write_it_in_python_and_in_sql(sync_app, sql):
    queue = sync_app.queue()
    for typed, stored, per_hour in [
        ("100/hr", "100/h", 100),
        ("100 per minute", "100/minute", 6000),
        (" 100/MIN\n", "100/min", 6000),
        ("1,000 jobs an hour", "1000/hour", 1000),
        ("10 requests\N{NO-BREAK SPACE}/ 2 hrs", "10/2h", 5),
        ("1 every 30 seconds", "1/30seconds", 120),
        ("168/week", "168/7d", 1),
        ("5 rps", "5/s", 18_000),
    ]:
        assert queue.set_limit("a", rate=typed).rate == stored
        assert sql(
            """insert into conveyor.limits (queue_name, rate) values ('q', %s)
               on conflict (queue_name, job_name) do update set rate = excluded.rate
               returning rate, round(per_second * 3600)""",
            typed,
        ) == [(stored, per_hour)]
    for unclear in ("100/M", "1,5/s", "1.000/s", "100 per", "100 per month", "5 MB/s", ""):
        with pytest.raises(ValueError, match="is not a rate"):
            queue.set_limit("a", rate=unclear)


def test_workers_whose_names_alternate_each_take_their_part_of_a_limit_in_one_claim(sync_app, sql):
    queue = sync_app.queue()
    queue.set_limit(concurrency=10)
    blockers = [job.id for job in queue.add_bulk([NewJob("blocker")] * 10)]
    sql("update conveyor.jobs set state = 'active', worker_id = 'a'")
    jobs = queue.add_bulk([NewJob(name) for name in "ab" * 100])
    sql(
        """insert into conveyor.worker_leases select name, 'q', array[name], 'host', 1, 100, false, '1 hour'
           from unnest('{a,b}'::text[]) name"""
    )

    def claim(worker):
        sql("select conveyor.claim_jobs(%s, 'q', 100, null, null, false)", worker)
        sql("update conveyor.limit_waiters set expires_at = 'infinity'")
        return [id for [id] in sql("select id from conveyor.jobs where attempt = 1 order by id")]

    assert claim("a") == claim("b") == []
    assert sql("select cardinality(jobs) from conveyor.limit_waiters") == [(10,), (10,)]
    sql("delete from conveyor.jobs where id = any (%s)", blockers)
    assert claim("a") == [job.id for job in jobs[:10:2]]
    assert claim("b") == [job.id for job in jobs[:10]]


def test_canaries_on_their_last_stall_all_get_through(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    queue.add_bulk([NewJob("a")] * 6)
    sql("update conveyor.jobs set stalls = max_stalls - 1 where id <= 3")
    queue.pause("a")
    passed = queue.canary(5, "a")
    sync_app.worker(handler, concurrency=10)
    wait_for(lambda: sorted(handler.ids) == sorted(passed))
