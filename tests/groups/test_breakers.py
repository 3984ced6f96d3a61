"""PauseGroup, and breakers that trip for the failing group alone."""

import asyncio
import json

import pytest

from conveyor_pg import InvalidType, InvalidValue, NewJob, PauseGroup, PauseJobName
from tests.support import changed, wait_for, wait_for_state

STATE = "select " + " + ".join(
    f"(select count(*) from conveyor.{table} where group_name <> '__all__')"
    for table in ("breakers", "breaker_failures", "breaker_checks", "paused_groups")
)


def held(sql):
    return sql(
        "select group_name, job_name, hold, reason from conveyor.paused_groups order by 1, 2"
    )


def failing_for(down):
    def handler(job):
        if job.group in down:
            raise ConnectionError

    return handler


def test_pause_group_holds_every_name_of_that_group_until_it_expires(sync_app, sql):
    queue, starts = sync_app.queue(), []

    def handler(job):
        starts.append(job)
        if job.data and len(starts) == 1:
            raise PauseGroup("1h", reason=OSError("secret"))

    first, second = queue.add("a", True, group="x"), queue.add("b", group="x", priority=1)
    others = [queue.add("a", priority=2, group=group) for group in ("y", None)]
    sync_app.worker(handler, concurrency=1)
    for job in others:
        wait_for_state(queue, job, "completed")
    assert held(sql) == [("x", "__all__", "handler", "OSError")] and not queue.is_paused()
    assert [(job.state, job.attempt) for job in map(queue.get_job, (first.id, second.id))] == [
        ("waiting", 0)
    ] * 2
    assert queue.get_pause_history(group="x")[0].actor == f"job {first.id}"
    sql("update conveyor.paused_groups set expires_at = now() + '50 ms'")
    wait_for_state(queue, second, "completed")


def test_pause_group_delays_a_job_with_no_group(sync_app):
    def handler(job):
        raise PauseGroup("1h")

    queue = sync_app.queue()
    sync_app.worker(handler)
    assert wait_for_state(queue, queue.add("a"), "delayed").attempt == 0
    assert not queue.get_pause_history()
    with pytest.raises(InvalidValue, match="PauseGroup's duration"):
        PauseGroup(0)


def test_groups_that_pause_together_share_a_commit(sync_app, sql):
    queue, started, everyone = sync_app.queue(), [], asyncio.Event()

    async def handler(job):
        started.append(job)
        if len(started) == 301:
            everyone.set()
        await everyone.wait()
        raise (PauseGroup if job.name == "a" else PauseJobName)(3600 + job.id)

    queue.add_bulk(
        [NewJob("a", group=f"g{n % 250}") for n in range(300)] + [NewJob("b", group="z")]
    )
    sync_app.worker(handler, concurrency=301)
    wait_for(lambda: len(started) == 301 and not queue.get_job_counts()["active"])
    [(groups, commits)] = sql(
        "select count(*), count(distinct xmin::text) from conveyor.paused_groups"
    )
    assert groups == 250 and commits <= 4
    assert queue.is_paused("b") and not queue.is_paused("a") and len(started) == 301


def test_a_breaker_trips_tests_and_closes_for_one_group_and_then_forgets_it(sync_app, sql):
    queue, down = sync_app.queue(backoff=0, max_attempts=10_000), {"x"}
    queue.set_breaker("a", failures=3, within=0.5, cooldown=0.05, ramp=0.1, per_group=True)
    bad = queue.add_bulk([NewJob("a", group="x")] * 3)
    sync_app.worker(failing_for(down))
    wait_for(lambda: [b for b in queue.get_breakers() if b.trips >= 2])
    assert held(sql) == [("x", "a", "breaker", "ConnectionError")]
    breaker, of_group = queue.get_breakers()
    assert (breaker.state, breaker.per_group, breaker.group, breaker.open_groups) == (
        "closed",
        True,
        None,
        1,
    )
    assert of_group.group == "x" and of_group.state != "closed"
    wait_for(lambda: "breaker" in queue.explain(bad[0].id).obstacles)
    for group in ("y", None):
        wait_for_state(queue, queue.add("a", group=group), "completed")

    down.clear()
    for job in bad:
        wait_for_state(queue, job, "completed")
    history = sql(
        "select action, group_name from conveyor.pause_history where actor = 'breaker' order by id"
    )
    assert [action for action, _ in history[:2] + history[-2:]] == [
        "paused",
        "canary",
        "resumed",
        "ramp",
    ]
    assert {group for _, group in history} == {"x"}
    wait_for(lambda: not sql.value(STATE))


def test_failures_count_apart_and_leave_nothing_behind(sync_app, sql):
    queue, groups = sync_app.queue(max_attempts=1), ["x", "y", "z", None, None]
    queue.set_breaker("a", failures=2, within="1h", cooldown=0.05, per_group=True)
    queue.add_bulk([NewJob("a", group=group) for group in [*groups, "z"]])
    sync_app.worker(failing_for(groups), concurrency=6)
    wait_for(lambda: queue.get_pause_history(group="z", limit=1)[0].action == "resumed")
    changes = sql(
        "select action, group_name, reason from conveyor.pause_history where hold = 'breaker' order by id"
    )
    assert changes == [
        ("paused", "z", "ConnectionError"),
        ("resumed", "z", "the group has no jobs left to try"),
    ]
    queue.set_breaker("a", within=0.001, ramp=None)
    sql("update conveyor.breakers set retry_at = now() where group_name <> '__all__'")
    wait_for(lambda: (sql("select conveyor.tend_breakers('q')"), not sql.value(STATE))[1])


def test_many_open_groups_are_listed_briefly_and_cleared_together(sync_app, sql):
    queue, down = sync_app.queue(backoff=0), {f"g{n}" for n in range(70)}
    queue.set_breaker("a", failures=1, cooldown="1h", per_group=True)
    queue.add_bulk([NewJob("a", group=group, max_attempts=10_000) for group in down])
    sync_app.worker(failing_for(down), concurrency=10)
    wait_for(lambda: queue.get_breakers()[0].open_groups == 70)
    queue.pause("a", group="by hand", hold="breaker")
    queue.pause("a", group="g0", reason="unpaid")
    queue.resume("a", group="g1", hold="breaker")
    queue.set_breaker("a", cooldown="2h")
    wait_for(lambda: queue.get_breakers()[0].open_groups == 71)
    breakers = sync_app.store.get_status().breakers
    assert [b.group for b in breakers[:3]] == [None, "by hand", "g0"] and len(breakers) == 21

    down.clear()
    assert queue.clear_breaker("a") and queue.get_breakers() == []
    assert held(sql) == [("g0", "a", "default", "unpaid")]
    wait_for(lambda: queue.get_job_counts()["completed"] == 69)


@pytest.mark.parametrize("per_group", [False, True])
def test_a_names_breaker_and_a_groups_do_not_hold_each_other_after_a_change(
    sync_app, sql, per_group
):
    queue = sync_app.queue()
    queue.set_breaker("a", cooldown=0.02, ramp=None, per_group=True)
    job = queue.add("a", group="x")
    for group in ("x", None):
        queue.pause("a", group=group, hold="breaker")
    queue.set_breaker("a", per_group=per_group)
    sync_app.worker(failing_for([]))
    wait_for_state(queue, job, "completed")
    wait_for(lambda: not queue.is_paused("a", group="x"))
    tried_for = sql.value("select group_name from conveyor.pause_history where action = 'canary'")
    assert tried_for == ("x" if per_group else None)


@pytest.mark.slow
def test_per_group_stays_as_it_is_unless_it_is_given(queue, cli):
    def set_by_cli(*options):
        return json.loads(cli("breaker", "q", "a", *options, "--json").stdout)[0]["per_group"]

    assert set_by_cli("--per-group")
    queue.set_breaker("a", failures=2)
    assert queue.get_breakers()[0].per_group
    with pytest.raises(InvalidType, match="per_group must be True or False"):
        queue.set_breaker("a", per_group="yes")
    assert not set_by_cli("--no-per-group")


def test_the_roles_of_an_operator_and_a_worker_are_enough(new_role, sync_app):
    def store_of(part):
        sync_app.store.grant(role := new_role(), part)
        return sync_app.new_store(changed(sync_app.url, user=role, password="secret"))

    errors = [PauseGroup(0.01), OSError()]

    def handler(job):
        if errors:
            raise errors.pop()

    operated, workers_store = sync_app.queue(store=store_of("operator")), store_of("worker")
    operated.set_breaker("a", failures=1, cooldown="1h", per_group=True)
    queue = sync_app.queue(store=workers_store)
    job = queue.add("a", group="x", dedup_key="k", backoff="1h")
    sync_app.worker(handler, store=workers_store)
    wait_for(lambda: operated.get_breakers()[-1].group == "x")
    assert "breaker" in operated.explain(job.id).obstacles
    queue.promote(job.id)
    operated.set_breaker("a", cooldown=0.01)
    wait_for_state(queue, job, "completed")
    assert {"handler", "breaker"} <= {c.hold for c in operated.get_pause_history(group="x")}
    assert operated.clear_breaker("a")
