"""A group's pause has what a name's has. That claims obey it is tested with the claim."""

import shlex
import threading

import psycopg
import pytest
from click.testing import CliRunner

from conveyor_pg import InvalidValue, WaitTimeout
from conveyor_pg.cli import main
from tests.conftest import Sql
from tests.support import Recorder, changed, wait_for, wait_until_asleep

INSERT = "insert into conveyor.paused_groups (queue_name, group_name) values (%s, %s)"
ORDER_HOLD = """insert into conveyor.paused_groups (queue_name, group_name, hold, paused_by, reason)
                values ('q', 'acme', 'job 7', 'order', 'ValueError')"""
ACTIVATE = """
    insert into conveyor.worker_leases (id, queue_name, host, pid, concurrency, paused_locally, lease)
    values ('w', 'q', 'host', 1, 1, false, '1 hour');
    update conveyor.jobs set state = 'active', worker_id = 'w', started_at = now()"""


def groups(pauses):
    return [pause.group for pause in pauses]


def entries(sql):
    return sql("select action, group_name, still_held from conveyor.pause_history order by id")


def test_a_groups_pause_is_apart_from_those_of_names_and_queues(app, queue, sql):
    heard = []
    app.store.subscribe("q", heard.append)
    made = queue.pause(group="acme", reason="unpaid", duration="1h")
    assert str(made).startswith("every job of group 'acme' in queue 'q', paused by")
    assert made.resume_command == "conveyor-pg resume q --group acme"
    assert made.covers("q", "a", "acme") and not made.covers("q", "a")
    assert queue.pause(group="acme", duration="1s") == made
    app.store.pause_all("a", group="zeta")

    assert queue.is_paused(group="acme") and queue.is_paused("a", group="zeta")
    assert not (queue.is_paused() or queue.is_paused("a") or queue.is_paused(group="zeta"))
    assert queue.get_paused_job_names() == [] == sql("table conveyor.active_pauses")
    queue.pause()
    assert queue.is_paused(group="other")
    assert groups(queue.get_pauses()) == [None, "acme", "zeta"]
    assert groups(queue.resume(force=True).remaining) == ["acme", "zeta"]

    resumed = queue.resume(group="acme")
    assert (resumed.lifted, resumed.remaining) == ([made], [])
    assert groups(app.store.resume_all("a", group="zeta").lifted) == ["zeta"]
    wait_for(lambda: len(heard) == 6)
    assert groups(heard) == ["acme", "zeta", None, None, "acme", "zeta"]
    assert groups(queue.get_pause_history(group="acme")) == ["acme", None, None, "acme"]


def test_only_a_name_that_a_group_can_have_is_accepted(sync_app, sql):
    for name, why in (
        ("__all__", "__all__"),
        (" acme", "stray spaces"),
        ("", "empty|not the name"),
    ):
        with pytest.raises(InvalidValue, match=why):
            sync_app.queue().pause(group=name)
        for statement in (
            INSERT,
            "select conveyor.pause_group(%s, %s)",
            "select conveyor.resume_group(%s, %s)",
            "select conveyor.group_canary(%s, %s, 1)",
            "call conveyor.wait_until_group_idle(%s, %s)",
        ):
            with pytest.raises(psycopg.errors.CheckViolation, match=f"group_name.*({why})"):
                sql(statement, "q", name)
    with pytest.raises(psycopg.errors.CheckViolation, match="group_name NULL"):
        sql("select conveyor.pause_group('q', null)")
    assert sync_app.store.get_pauses() == []


@pytest.mark.parametrize("role", ["origin", "replica"])
def test_every_change_by_sql_is_recorded(sql, role):
    sql(f"set session_replication_role = {role}")
    assert (sql(INSERT, "q", "a"), sql(INSERT, "q", "a")) == (1, 0)
    sql("update conveyor.paused_groups set reason = 'unpaid'")
    sql("update conveyor.paused_groups set group_name = 'b'")
    sql("truncate conveyor.paused_job_names")
    sql("truncate conveyor.paused_groups")
    sql("select conveyor.pause_group('q', 'c', expires_at => now() + '1 h')")
    assert sql.value("select conveyor.next_pause_expiry()") is None
    sql("update conveyor.paused_groups set expires_at = '2000-01-01'")
    sql("select conveyor.remove_expired_pauses()")
    assert entries(sql) == [
        *(("paused", "a", True), ("changed", "a", True), ("resumed", "a", False)),
        *(("paused", "b", True), ("resumed", "b", False)),
        *(("paused", "c", True), ("changed", "c", False), ("expired", "c", False)),
    ]


def test_a_groups_barrier_waits_only_for_its_queues_grouped_claims_and_wakes_nobody(sql, console):
    payloads = []
    sql.add_notify_handler(lambda notify: payloads.append(notify.payload))
    sql("listen conveyor; set lock_timeout = '50ms'")
    console("""select pg_advisory_xact_lock_shared(conveyor.barrier_lock_key()),
                      pg_advisory_xact_lock_shared(conveyor.group_barrier_lock_key('busy'))""")
    for queue_name in ("busy", "__all__"):
        with pytest.raises(psycopg.errors.LockNotAvailable):
            sql(INSERT, queue_name, "acme")
    sql("set lock_timeout = '20s'")
    sql(INSERT, "q", "acme")
    assert sql("table conveyor.group_checks") == []
    sql("delete from conveyor.paused_groups")
    assert sql("select queue_name, group_name from conveyor.group_checks") == [("q", "acme")]
    assert payloads == ["history", "history"]


def test_writers_that_take_barriers_in_opposite_orders_do_not_deadlock(url, sql, console):
    def pause_both(*queue_names):
        with Sql.connect(url) as writer:
            for queue_name in queue_names:
                writer(INSERT, queue_name, queue_names[0])

    console("select pg_advisory_xact_lock_shared(conveyor.group_barrier_lock_key('middle'))")
    waiting = """select count(*) from pg_locks join pg_database on oid = database
                 where not granted and datname = current_database()"""
    writers = []
    for order in (("a", "middle", "b"), ("b", "a")):
        writers.append(threading.Thread(target=pause_both, args=order))
        writers[-1].start()
        wait_for(lambda: sql.value(waiting) == len(writers))
    console.commit()
    for writer in writers:
        writer.join()
    assert [group for _, group, _ in entries(sql)] == list("aaabb")


def test_ending_another_pause_never_skips_a_failed_ordered_job(sync_app, sql, console, url):
    queue = sync_app.queue()
    console(ORDER_HOLD)
    assert not console(
        "select from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"
    )
    console.commit()
    assert entries(sql) == []
    queue.pause(group="acme")
    [hold] = queue.resume(group="acme").remaining
    assert hold.hold == "job 7" and not queue.resume(group="acme", hold="billing").lifted
    assert queue.resume(group="acme").lifted == [hold]
    assert entries(sql)[-1] == ("resumed", "acme", False)

    sql(ORDER_HOLD), queue.pause(group="acme")
    assert len(queue.resume(group="acme", force=True).lifted) == 2
    sql(ORDER_HOLD)
    CliRunner().invoke(main, [*shlex.split(hold.resume_command)[1:], "--url", url])
    assert queue.get_pauses() == []


def test_a_pause_stops_only_the_ramps_that_it_covers(sync_app):
    queue, store = sync_app.queue(), sync_app.store
    for name, group in ((None, None), ("a", None), (None, "acme"), ("a", "acme"), (None, "zeta")):
        queue.pause(name, group=group)
    for pause in queue.get_pauses():
        queue.resume(pause.job_name, group=pause.group, ramp="1h")

    def ramps():
        return {(ramp.job_name, ramp.group) for ramp in store.get_ramps()}

    queue.pause(group="acme")
    assert ramps() == {(None, None), ("a", None), (None, "zeta")}
    queue.pause()
    assert ramps() == set()


def test_a_wait_is_for_the_groups_jobs_alone(sync_app, sql):
    queue, seen = sync_app.queue(), []
    busy = sql.value(
        "insert into conveyor.jobs (queue_name, name, group_name) values ('q', 'a', 'busy') returning id"
    )
    queue.add("a")
    sql(ACTIVATE)
    with queue.paused(group="acme") as pause:
        assert queue.get_pauses() == [pause] and pause.group == "acme"
    sql("call conveyor.wait_until_group_idle('q', 'acme')")
    with pytest.raises(WaitTimeout):
        sync_app.store.wait_until_idle(timeout=0, group="busy", on_progress=seen.extend)
    assert [(job.id, job.group) for job in seen] == [(busy, "busy")]
    with pytest.raises(psycopg.Error, match=f"job {busy} "):
        sql("call conveyor.wait_until_group_idle('q', 'busy', timeout => '0')")
    assert queue.get_pauses() == []


def add(sql, group, count=1, ordered=False, name="a"):
    rows = sql(
        """insert into conveyor.jobs (queue_name, name, group_name, ordered)
           select 'q', %s, %s, %s from generate_series(1, %s) returning id""",
        *(name, group, ordered, count),
    )
    return [job_id for (job_id,) in rows]


def test_a_pass_goes_only_to_a_job_that_could_then_start(sync_app, sql):
    queue = sync_app.queue()
    unpaid, ordered = add(sql, "unpaid", 3), add(sql, "ordered", 3, ordered=True)
    free, plain = add(sql, "free", 3), add(sql, None)
    other_name = add(sql, "unpaid", name="b")
    queue.pause(group="unpaid")
    assert queue.canary(1, "a", group="unpaid") == unpaid[:1]
    with pytest.raises(InvalidValue, match='no pause holds every job of group "free"'):
        queue.canary(1, group="free")

    queue.pause("a")
    assert queue.canary(5, group="unpaid") == other_name
    with pytest.raises(InvalidValue, match="one pause only"):
        queue.canary(1, "a", group="unpaid")
    assert queue.canary(3, "a") == [ordered[0], free[0], *plain]
    assert queue.canary(1, "a", group="free") == free[1:2]
    assert queue.canary(9, "a") == free[2:]
    frees = (
        "select conveyor.pass_frees(c, 'a', group_name) from conveyor.canaries c where job_id = %s"
    )
    assert (sql.value(frees, unpaid[0]), sql.value(frees, free[0])) == (False, True)
    queue.resume("a")
    assert sql("select job_id from conveyor.canaries order by 1") == [(unpaid[0],), (*other_name,)]
    queue.resume(group="unpaid")
    assert sql("table conveyor.canaries") == []


def test_a_group_that_no_job_has_gets_a_warning(sql):
    warnings = []
    sql.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    add(sql, "acme", ordered=True), add(sql, "zeta")
    sql(
        "update conveyor.jobs set state = 'completed', finished_at = now() where group_name = 'zeta'"
    )
    sql(INSERT, "q", "acme"), sql(INSERT, "__all__", "zeta")
    sql("select conveyor.pause_group('q', 'new', hold => 'breaker')")
    assert warnings == []
    sql(INSERT, "q", "acmee"), sql(INSERT, "__all__", "Zeta"), sql(INSERT, "qq", "acme")
    assert [warning.removeprefix("the pause stands, but no job ") for warning in warnings] == [
        'is known for group "acmee" in queue "q". Did you mean "acme"?',
        'is known for group "Zeta" in any queue. Did you mean "zeta"?',
        'or worker is known for queue "qq". Did you mean "q"?',
    ]


def test_many_paused_groups_take_few_locks_and_keep_every_list_short(sync_app, sql, console):
    queue, warnings = sync_app.queue(), []
    queue.pause("a"), queue.pause(group="g-102", hold="billing")
    console.add_notice_handler(warnings.append)
    console("""insert into conveyor.paused_groups (queue_name, group_name, paused_by, hold)
               select 'q', 'g-' || n, case when n < 350 then 'ann' else 'breaker' end, 'h'
               from generate_series(100, 399) n""")
    locks = "select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"
    assert (console.value(locks), len(warnings)) == (200, 20)
    console.commit()

    for scope in (queue, sync_app.store):
        assert groups(scope.get_pauses(limit=3)) == [None, "g-100", "g-101", "g-102", "g-102"]
        assert groups(scope.get_pauses(limit=1, after="g-102")) == ["g-103"]
        assert groups(scope.get_pauses(group="g-399", limit=0)) == [None, "g-399"]
        for of_groups, last in (("none", None), ("people", "g-349"), ("all", "g-399")):
            for name in (None, "a"):
                history = scope.get_pause_history(job_name=name, limit=1, of_groups=of_groups)
                assert groups(history) == [last]
    assert groups(queue.get_pause_history(group="g-399")) == [None, "g-399"]
    assert len(queue.resume().remaining) == 11
    with pytest.raises(InvalidValue, match="of_groups must be one of"):
        queue.get_pause_history(of_groups="some")


def test_of_what_machines_did_to_groups_only_the_pauses_in_force_outlast_pruning(sql):
    def breaker(verb, group):
        sql(f"select conveyor.{verb}_group('q', %s, hold => 'breaker', actor => 'breaker')", group)

    sql("select conveyor.pause('q', hold => 'breaker', actor => 'breaker')")
    for group in ("recovered", "down"):
        breaker("pause", group), breaker("resume", group)
    breaker("pause", "down")
    (
        sql("select conveyor.pause_group('q', 'acme')"),
        sql("select conveyor.resume_group('q', 'acme')"),
    )
    sql("update conveyor.pause_history set happened_at = happened_at - interval '31 days'")
    sql("alter table conveyor.paused_groups disable trigger user")
    sql("update conveyor.paused_groups set paused_at = paused_at - interval '31 days'")
    sql("select conveyor.prune_history(0)")
    assert [entry[:2] for entry in entries(sql)] == [
        *(("paused", None), ("paused", "down"), ("paused", "acme"), ("resumed", "acme"))
    ]


def test_an_operator_may_do_all_of_it(new_role, url, sql):
    role = new_role()
    sql("select conveyor.grant_access(%s, 'operator')", role)
    [job_id] = add(sql, "acme")
    with Sql.connect(changed(url, user=role, password="secret"), autocommit=True) as operator:
        operator(INSERT, "q", "acme")
        operator("select conveyor.pause_group('q', 'acme', reason => 'unpaid')")
        operator("call conveyor.wait_until_group_idle('q', 'acme')")
        assert operator.value("select conveyor.group_canary('q', 'acme', 1)") == job_id
        assert operator("select conveyor.resume_group('q', 'acme', ramp => '1 min')")
        assert operator.value("select group_name from conveyor.ramp_status") == "acme"


def test_the_commands_take_a_group_and_name_it(sync_app, sql, url):
    def run(line, status=0):
        result = CliRunner().invoke(main, [*shlex.split(line), "--url", url])
        assert result.exit_code == status, result.output
        return result.output

    add(sql, "busy"), sql(ACTIVATE)
    [job_id] = add(sql, "a corp")
    assert "with the same --url: conveyor-pg resume q --group 'a corp'" in run(
        "pause q --group 'a corp' --wait"
    )
    assert f"for group 'a corp': {job_id}" in run("canary q 1 --group 'a corp'")
    assert "Still paused: every job of group 'a corp'" in run("resume q", status=5)
    assert "no pause of every job of group 'busy'" in run("resume q --group busy")
    assert "Lifted: every job of group 'a corp'" in run("resume q --group 'a corp'")
    assert run("history q").count("a corp") == run("history --group 'a corp'").count("a corp") == 3
    assert "No history" in run("history q --group busy") == run("history q --of-groups none")
    assert "does not apply to --worker" in run("pause --worker w --group busy", status=2)


def test_workers_follow_a_groups_canary_ramp_and_expiry_with_no_polling(sync_app, sql):
    queue, handler, heard = sync_app.queue(), Recorder(), []
    queue.events.on("resumed", heard.append)
    sync_app.store.pause_all(group="acme")
    queue.pause(group="zeta", duration="1h")
    acme, zeta = add(sql, "acme", 3), add(sql, "zeta")
    sync_app.worker(handler, concurrency=4)
    wait_until_asleep(sql)
    assert queue.canary(1, group="acme") == acme[:1] == wait_for(lambda: handler.ids)
    sync_app.store.resume_all(group="acme", ramp="100ms")
    wait_for(lambda: sorted(handler.ids) == acme)
    sql("update conveyor.paused_groups set expires_at = now() + '100 ms'")
    wait_for(lambda: handler.ids[3:] == zeta and len(heard) == 2)
    assert [(event.group, event.expired) for event in heard] == [("acme", False), ("zeta", True)]


def test_a_names_canary_finds_a_group_behind_those_that_cannot_start(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    queue.pause("a")
    sql("""insert into conveyor.jobs (queue_name, name, group_name)
           select 'q', 'a', 'unpaid-' || n from generate_series(1, 110) n;
           insert into conveyor.paused_groups (queue_name, group_name)
           select queue_name, group_name from conveyor.jobs""")
    ordered = add(sql, "acme", 2, ordered=True)
    sync_app.worker(handler)
    assert queue.canary(1, "a") == ordered[:1] == wait_for(lambda: handler.ids)


def test_the_history_says_whether_a_person_or_a_retry_ended_a_failed_jobs_hold(sync_app):
    queue = sync_app.queue()
    job = queue.add("a", group="acme", ordered=True, max_attempts=1)
    sync_app.worker(lambda job: 1 / 0)
    for end in (lambda: queue.retry(job.id), lambda: queue.resume(group="acme", actor="ann")):
        wait_for(lambda: queue.is_paused(group="acme"))
        end()
    assert [change.actor for change in queue.get_pause_history(group="acme")] == ["order", "ann"]
