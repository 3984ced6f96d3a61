"""Priority comes first; within a priority, groups take turns."""

import random
from collections import Counter

import pytest

from conveyor_pg import NewJob
from tests.support import PROMPTLY, Recorder, wait_for, wait_for_state, wait_until_asleep


def drained(app, handlers=None, concurrency=1):
    """The jobs, in the order that they started."""
    ran = []

    async def handle(job):
        ran.append(job)

    handler = handle if handlers is None else dict.fromkeys(handlers, handle)
    app.worker(handler, start=False, concurrency=concurrency).drain()
    return ran


def groups_of(jobs):
    return "".join(job.group or "-" for job in jobs)


def add(app, groups, name="job", **options):
    jobs = [NewJob(name, group=None if group == "-" else group, **options) for group in groups]
    return app.queue().add_bulk(jobs)


def test_groups_take_turns_and_each_keeps_its_own_order(sync_app, sql):
    added = add(sync_app, "aaaabbc")
    ran = drained(sync_app)
    assert groups_of(ran) == "abcabaa"
    assert [job.id for job in ran if job.group == "a"] == [job.id for job in added[:4]]
    assert sql("table conveyor.tickets") == sql("table conveyor.group_checks") == []


def test_many_names_or_many_adds_win_no_more_turns(sync_app):
    for name in "xyzxyz":
        add(sync_app, "a", name)
    add(sync_app, "bbb")
    ran = drained(sync_app)
    assert groups_of(ran) == "abababaaa"
    assert "".join(job.name for job in ran if job.group == "a") == "xyzxyz"


def test_jobs_with_no_group_take_turns_as_one_group_in_their_own_order(sync_app):
    add(sync_app, "-----aaabb")
    ran = drained(sync_app)
    assert groups_of(ran) == "-ab-ab-a--"
    assert (ids := [job.id for job in ran if job.group is None]) == sorted(ids)


def test_jobs_with_no_group_keep_their_turn_behind_paused_groups(sync_app):
    add(sync_app, "ayzaa--")
    for group in "yz":
        sync_app.queue().pause(group=group)
    assert groups_of(drained(sync_app)) == "-a-aa"


def test_priority_comes_before_turns(sync_app):
    add(sync_app, "aab-", priority=5)
    add(sync_app, "--", priority=3)
    add(sync_app, "ccb", priority=1)
    add(sync_app, "-", priority=-(2**31))
    add(sync_app, "d", priority=2**31 - 1)
    assert groups_of(drained(sync_app)) == "-cbc---abad"


@pytest.mark.parametrize("concurrency", [4, 7, 50])
def test_shares_are_equal_at_any_concurrency(sync_app, concurrency):
    add(sync_app, "a" * 300 + "-" * 300 + "b" * 300)
    shares = Counter(groups_of(drained(sync_app, concurrency=concurrency)[:450]))
    assert all(abs(count - 150) <= concurrency for count in shares.values()), shares


def test_a_new_tenant_takes_one_of_the_next_free_slots(sync_app):
    queue, ran = sync_app.queue(), []
    add(sync_app, "a" * 500)

    def handle(job):
        ran.append(job)
        if len(ran) == 100:
            queue.add("job", group="b")
            queue.add("job", group="c", priority=-1)

    sync_app.worker(handle, concurrency=1)
    wait_for(lambda: len(ran) == 502)
    assert groups_of(ran[100:104]) == "caba"


def test_a_worker_steps_over_paused_and_unhandled_names_in_many_groups(sync_app):
    queue = sync_app.queue()
    queue.add_bulk([NewJob(name, group=str(n)) for n in range(400) for name in ("held", "theirs")])
    add(sync_app, "112", "ours")
    queue.pause("held")
    assert groups_of(drained(sync_app, ["held", "ours"])) == "121"
    assert len(drained(sync_app, concurrency=50)) == 400
    queue.resume("held")
    assert len(drained(sync_app, concurrency=50)) == 400


def test_sql_and_copy_add_grouped_jobs_and_wake_a_worker(sync_app, sql):
    sync_app.worker(recorder := Recorder())
    wait_until_asleep(sql)
    sql("""insert into conveyor.jobs (queue_name, name, group_name, ordered)
           values ('q', 'job', 'a', true), ('q', 'job', null, false), ('q', 'job', 'a', true)""")
    with sql.cursor().copy(
        "copy conveyor.jobs (id, queue_name, name, group_name) from stdin"
    ) as rows:
        for job_id, group in ((30, "b"), (10, "c"), (20, "d")):
            rows.write_row([job_id, "q", "job", group])
    wait_for(lambda: len(recorder.jobs) == 6, PROMPTLY)
    assert sorted((job.group or "", job.ordered) for job in recorder.jobs)[:4] == [
        ("", False), ("a", True), ("a", True), ("b", False),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("group", "ordered", "cause"),
    [
        ("a ", False, "stray_spaces"),
        ("__all__", False, "all_marker"),
        (None, True, "needs a group"),
    ],
)
def test_sql_cannot_write_a_group_that_no_pause_could_name(sql, group, ordered, cause):
    insert = "insert into conveyor.jobs (queue_name, name, group_name, ordered) values ('q', 'a', %s, %s)"
    sql(insert, "fine", False)
    for statement in (insert, "update conveyor.jobs set group_name = %s, ordered = %s"):
        with pytest.raises(Exception, match=cause):
            sql(statement, group, ordered)


def test_a_job_that_is_changed_by_hand_keeps_a_ticket(sync_app, sql):
    queue = sync_app.queue()
    first, second, third, plain = add(sync_app, "aaa-")
    queue.change_priority(third.id, -1)
    sql("update conveyor.jobs set group_name = 'b' where id in (%s, %s)", second.id, plain.id)
    sql("update conveyor.jobs set group_name = null where id = %s", first.id)
    assert [job.id for job in drained(sync_app)] == [third.id, first.id, second.id, plain.id]


def test_a_locked_job_holds_up_no_other_and_runs_once_it_is_free(sync_app, console):
    locked, *others = add(sync_app, "aaa")
    console("select from conveyor.jobs where id = %s for update", locked.id)
    sync_app.worker(recorder := Recorder(), concurrency=1)
    wait_for(lambda: recorder.ids == [job.id for job in others])
    console.commit()
    wait_for_state(sync_app.queue(), locked, "completed", PROMPTLY)


def test_the_sweep_finds_jobs_that_were_written_with_triggers_off(sync_app, sql):
    sql("""set session_replication_role = replica;
           insert into conveyor.jobs (queue_name, name, group_name, ordered)
           values ('q', 'job', 'a', false), ('q', 'job', 'b', true), ('q', 'job', 'b', true)""")
    assert sql("table conveyor.tickets") == []
    assert groups_of(drained(sync_app)) == "abb"


def test_delays_retries_and_flows_all_lead_back_into_the_line(sync_app):
    queue, rng = sync_app.queue(backoff=0), random.Random(1)
    add(sync_app, "ab", delay=0.05)
    children = [NewJob("job", group="c"), NewJob("job", group="d")]
    sync_app.store.add_flow(NewJob("job", queue_name="q", group="e", children=children))
    queue.add_bulk([NewJob("flaky", group=group, max_attempts=99) for group in "aabbff"])

    def handle(job):
        assert job.name != "flaky" or rng.random() < 0.3

    sync_app.worker(handle)
    wait_for(lambda: queue.get_job_counts()["completed"] == 11)


def test_a_turn_rewrites_few_of_the_tickets_of_a_group_with_many_names(sync_app, sql):
    queue = sync_app.queue()
    added = queue.add_bulk([NewJob(f"name-{n % 50}", group="a") for n in range(100)])
    sql("""insert into conveyor.worker_leases
             (id, queue_name, host, pid, concurrency, paused_locally, lease, revision)
           values ('w', 'q', 'host', 1, 1, false, '1 hour', 2)""")
    claim = (
        "select claimed::json -> 0 -> 1 from conveyor.claim_jobs('w', 'q', 1, null, null, false)"
    )
    assert sql.value(claim) == added[0].id
    sql("update conveyor.tickets set turn = turn + 3600 where first_id > %s", added[1].id)
    before = set(sql("select ctid from conveyor.tickets"))
    assert sql.value(claim) == added[1].id
    assert len(set(sql("select ctid from conveyor.tickets")) - before) == 3
    queue.pause("name-2")
    assert [job.id for job in drained(sync_app)] == [j.id for j in added[3:] if j.name != "name-2"]
