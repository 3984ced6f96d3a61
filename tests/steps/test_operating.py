"""What operators see of steps, and what they can do to them."""

import asyncio
import json

import pytest
from prometheus_client import CollectorRegistry

from conveyor_pg import AsyncSteps, NewJob, Steps, Unrecoverable
from conveyor_pg._ops import workers
from conveyor_pg._ops.search import bulk
from conveyor_pg.client.actions import LeftAlone
from conveyor_pg.client.actions.jobs import promote
from conveyor_pg.contrib.prometheus import QueueCollector, instrument
from tests.support import changed


def review(job):
    steps = Steps(job)
    steps.run("draft", lambda: "a secret")
    answer = steps.wait_for("approval", job.data)
    steps.sleep("cool-off", "1h")
    return answer


def store_steps(sql, job, count):
    sql("update conveyor.jobs set has_steps = true where id = %s", job.id)
    sql(
        "insert into conveyor.steps (job_id, kind, name, result, finished_at) "
        "select %s, 'run', n, '1', now() from generate_series(1, %s::int) n",
        job.id,
        count,
    )


def test_an_operator_is_told_what_a_job_waits_for_but_reads_no_result(new_role, sync_app, sql, url):
    queue, worker = sync_app.queue(), sync_app.worker(review, start=False)
    head, behind = queue.add_bulk([NewJob("n", group="g", ordered=True, expires="1d")] * 2)
    timed, sleeper = queue.add("n", "3d"), queue.add("n")
    queue.signal(sleeper.id, "approval")
    worker.drain()
    sql("select conveyor.grant_access(%s, 'operator')", role := new_role())
    store = sync_app.new_store(changed(url, user=role, password="secret"))
    for job, obstacle, words in [
        (head, "signal", 'signal "approval", with no timeout.\nIt will expire at'),
        (head, "signal", '1 of its steps, most recently "draft".'),
        (behind, "ordered", "which is waiting for a signal."),
        (timed, "signal", "which times out in 2 days 23:"),
        (sleeper, "sleep", 'sleeping in the step "cool-off" for another 00:'),
    ]:
        said = store.explain(job.id)
        assert said.obstacles == [obstacle, "no-worker"] and words in said.text, said.text
    assert not sql.value("select has_any_column_privilege(%s, 'conveyor.steps', 'select')", role)
    [backlog] = store.get_status().backlog
    assert (backlog.runnable, backlog.delayed, backlog.oldest_runnable_age) == (0, 4, None)
    before = store.get_activity()
    queue.cancel(head.id)
    assert len(store.get_activity()) == len(before)


def test_many_waits_are_explained_briefly_and_a_retrys_delay_is_no_wait(sync_app):
    async def handle(job):
        await asyncio.gather(*map(AsyncSteps().wait_for, "abcdefgh"), return_exceptions=True)
        assert job.data

    queue = sync_app.queue()
    waiting, failing = queue.add("n", True), queue.add("n", False, backoff="1h")
    sync_app.worker(handle, start=False).drain()
    assert '"e", with no timeout.\nIt has 3 more such waits.' in queue.explain(waiting.id).text
    assert queue.explain(failing.id).obstacles[0] == "not-due" and queue.promote(failing.id)


def test_promote_ends_a_sleep_and_leaves_a_wait_for_a_signal(new_role, sync_app, sql, url):
    sql("select conveyor.grant_access(%s, 'worker')", role := new_role())
    store = sync_app.new_store(changed(url, user=role, password="secret"))
    queue, worker = sync_app.queue(store=store), sync_app.worker(review, start=False)
    job = queue.add("n", "3d")
    worker.drain()
    with pytest.raises(LeftAlone, match="waiting for a signal"):
        promote(store, None, id=job.id)
    assert queue.cancel(job.id) and queue.retry(job.id, afresh=True)
    queue.signal(job.id, "approval", "yes")
    worker.drain()
    assert queue.promote(job.id)
    worker.drain()
    assert queue.get_job(job.id).result == "yes"


def test_a_retry_keeps_steps_and_signals_unless_it_is_afresh(app, queue):
    calls = []

    def handle(job):
        Steps().run("count", lambda: calls.append(1) or len(calls))
        raise Unrecoverable(Steps().wait_for("approval"))

    def stored():
        worker.drain()
        return [(step.kind, step.name, step.result) for step in queue.get_steps(job.id)]

    job, worker = queue.add("n"), app.worker(handle, start=False)
    queue.signal(job.id, "approval", "old")
    first = [("signal", "approval", "old"), ("run", "count", 1)]
    assert not queue.retry(job.id, afresh=True) and stored() == first
    assert queue.retry(job.id) and stored() == first
    assert queue.retry(job.id, afresh=True)
    assert stored() == [("run", "count", 2), ("signal", "approval", None)]
    assert queue.signal(job.id, "approval", "new") and stored()[1][2] == "new"
    assert app.queue("other").get_steps(job.id) == []
    assert queue.retry_jobs(afresh=True) == 1 and queue.get_steps(job.id) == []


def test_a_later_batch_does_not_restart_the_children_of_a_fresh_start(sync_app, monkeypatch):
    def handle(job):
        if job.name == "parent":
            Steps().children("all", [NewJob("child")], on_child_failure="ignore")
        raise Unrecoverable("no")

    monkeypatch.setattr(bulk, "_AFRESH_BATCH", 1)
    queue = sync_app.queue()
    job = queue.add("parent")
    sync_app.worker(handle, start=False).drain()
    [child] = sync_app.store.get_children(job.id)
    queue.retry_jobs(afresh=True)
    assert [queue.get_job(each.id).state for each in (job, child)] == ["waiting", "failed"]


def test_a_fresh_start_reaches_down_a_flow_and_not_up(sync_app, sql):
    queue = sync_app.queue()
    top = sync_app.store.add_flow(
        NewJob("n", queue_name="q", children=[NewJob("n", children=[NewJob("n")])])
    )
    family = [top, middle := top.children[0], middle.children[0]]
    for job in family:
        store_steps(sql, job, 1)
    assert queue.cancel(middle.id) and queue.retry(middle.id, afresh=True)
    assert [len(queue.get_steps(job.id)) for job in family] == [1, 0, 0]


@pytest.mark.slow
def test_the_command_line_signals_shows_and_starts_afresh(sync_app, sql, cli):
    queue, worker = sync_app.queue(), sync_app.worker(review, start=False)
    job, late, done = queue.add("n"), queue.add("n", 0, max_attempts=1), queue.add("n")
    queue.cancel(done.id)
    store_steps(sql, job, 1000)
    queue.signal(job.id, "large", "\x9b2J" + "x" * 99_997)
    worker.drain()
    shown = cli("jobs", "show", str(job.id)).stdout
    assert len(shown) < 3000 and "\x9b" not in shown and "9000-" not in shown
    for words in (
        "when a signal comes",
        "983 more",
        "(100,002 characters)",
        '"approval" unfinished',
    ):
        assert words in shown
    assert len(json.loads(cli("jobs", "show", str(job.id), "--json").stdout)["steps"]) == 1003
    for job_id, data, code, words in [
        (job.id, "{", 2, ""),
        (job.id, '{"ok": true}', 0, "Sent"),
        (job.id, "1", 7, "already has"),
        (late.id, "1", 4, "given up"),
        (done.id, "1", 1, "has finished"),
        (404, "1", 6, "no job 404"),
    ]:
        sent = cli("signal", str(job_id), "approval", data)
        assert sent.returncode == code and words in sent.stdout
    assert queue.get_steps(job.id)[-1].result == {"ok": True}
    for selection in ([str(late.id)], ["--queue", "q"]):
        assert cli("jobs", "retry", *selection, "--afresh", "--yes").returncode == 0
        assert queue.get_steps(late.id) == []
        worker.drain()


def test_retention_looks_at_the_clock_after_each_job_with_many_steps(sync_app, sql):
    queue = sync_app.queue()
    for job in queue.add_bulk([NewJob("n")] * 8)[4:]:
        store_steps(sql, job, 2500)
    sql("update conveyor.jobs set state = 'completed', finished_at = now() - interval '1 day'")
    sql(
        "create table chunks (size bigint);"
        "create function note() returns trigger language plpgsql as "
        "'begin insert into chunks select count(*) from gone where has_steps; return null; end';"
        "create trigger note after delete on conveyor.jobs referencing old table as gone "
        "execute function note()"
    )
    sweep = workers.Sweep(since=None)
    while not sync_app.store._database.run(workers.prune_jobs("q", "completed", 0, sweep)):
        pass
    assert sql("select max(size), sum(size) from chunks") == [(1, 4)]
    assert sql.value("select count(*) from conveyor.steps") == 0


def test_the_metrics_show_no_failure_and_no_distant_time(sync_app):
    registry, worker = CollectorRegistry(), sync_app.worker(review, start=False)
    instrument(worker, registry=registry)
    registry.register(QueueCollector(sync_app.store))
    sync_app.queue().add("n")
    worker.drain()
    samples = [sample for metric in registry.collect() for sample in metric.samples]
    assert not any(each.value for each in samples if each.name == "conveyor_attempts_total")
    assert max(abs(each.value) for each in samples if "created" not in each.name) < 1e10


def test_a_wait_for_children_names_its_step(sync_app):
    queue = sync_app.queue()
    job = queue.add("n")
    fan_out = {"n": lambda job: Steps().children("pages", [NewJob("page")] * 2)}
    sync_app.worker(fan_out, start=False).drain()
    said = queue.explain(job.id)
    assert said.obstacles == ["children"] and '2 of its children, in the step "pages"' in said.text
    assert not queue.promote(job.id)
