import pytest
from prometheus_client import CollectorRegistry

from conveyor_pg import ChildFailed, JobFailed, NewJob, Snooze, Unrecoverable
from conveyor_pg.client.actions.jobs import cancel, remove
from conveyor_pg.contrib.prometheus import instrument
from tests.support import PROMPTLY, Recorder, changed, stays, wait_for, wait_for_state


def total(job):
    if job.data == "bad":
        raise Unrecoverable("no good")
    return (job.data or 0) + sum(child.result or 0 for child in job.children)


def tree(*leaves, policy="fail"):
    middle = NewJob(
        "middle", 10, children=[NewJob("leaf", data) for data in leaves], on_child_failure=policy
    )
    return NewJob("root", 100, queue_name="q", children=[middle])


def states(store, root):
    """From the root down."""
    level, found = [store.get_job(root.id)], []
    while level:
        found += [job.state for job in level]
        level = [child for job in level for child in store.get_children(job.id)]
    return found


def test_a_parent_runs_after_its_children_across_queues_and_reads_their_results(app, queue):
    far = NewJob("far", 5, queue_name="r", children=[NewJob("inherits", 7)])
    root = app.store.add_flow(NewJob("root", 1, queue_name="q", children=[NewJob("near", 2), far]))
    assert root.state == "waiting-children" and root.children[1].children[0].queue_name == "r"
    assert root.children[0] == queue.get_job(root.children[0].id)
    app.worker(total)
    wait_for_state(queue, root.children[0], "completed")
    assert "waiting for 1 of its children" in queue.explain(root.id).text
    app.worker(total, "r", store=app.new_store())
    assert queue.wait_until_finished(root.id, PROMPTLY) == 15


def test_a_flow_is_added_whole_or_not_at_all(sync_app, console, sql):
    store = sync_app.store
    looped = NewJob("a", queue_name="q")
    looped.children = [looped]
    for bad, message in [
        (tree(1, float("nan")), "job 'leaf'.*JSON"),
        (NewJob("a"), "needs a queue_name"),
        (tree(1, policy="shrug"), "'fail' or 'ignore'"),
        (NewJob("a", queue_name="q", dedup_key="k"), "dedup_key"),
        (looped, "a flow is a tree"),
    ]:
        with pytest.raises(ValueError, match=message):
            store.add_flow(bad)
    with pytest.raises(ValueError, match="add_flow"):
        sync_app.queue().add_bulk([tree(1)])
    store.add_flow(tree(1, 2), connection=console)
    console.rollback()
    assert sql("select * from conveyor.jobs") == []


def test_a_failure_reaches_the_ancestors_and_a_retry_revives_them(sync_app, sql):
    store, queue = sync_app.store, sync_app.queue()
    sync_app.worker(total)
    for retried in ("the leaf", "the root"):
        root = store.add_flow(tree(1, "bad"))
        with pytest.raises(JobFailed, match=r"ChildFailed: its child \d+ \(middle\) failed"):
            queue.wait_until_finished(root.id, 5)
        assert states(store, root) == ["failed", "failed", "completed", "failed"]
        leaf = root.children[0].children[1]
        sql("update conveyor.jobs set data = '2' where id = %s", leaf.id)
        assert queue.retry(leaf.id if retried == "the leaf" else root.id)
        assert queue.wait_until_finished(root.id, 5) == 113


def test_a_parent_may_ignore_failed_and_cancelled_children(sync_app):
    queue = sync_app.queue()
    root = sync_app.store.add_flow(tree(1, "bad", 4, policy="ignore"))
    queue.cancel(root.children[0].children[2].id)
    sync_app.worker(total)
    assert queue.wait_until_finished(root.id, 5) == 111


def test_cancelling_with_no_worker_goes_up_as_a_failure_and_down_as_a_cancel(sync_app):
    store, queue = sync_app.store, sync_app.queue()
    up, down = store.add_flow(tree(1, 2)), store.add_flow(tree(1, 2))
    queue.cancel(up.children[0].children[0].id)
    queue.cancel(down.id)
    assert states(store, up) == ["failed", "failed", "cancelled", "waiting"]
    assert states(store, down) == ["cancelled"] * 4
    queue.retry(down.id)
    assert states(store, down) == ["waiting-children"] * 2 + ["waiting"] * 2


def test_a_ready_parent_meets_pauses_and_its_delay(sync_app):
    store, queue = sync_app.store, sync_app.queue()
    sync_app.worker(total)
    queue.pause("root")
    root = store.add_flow(tree(1))
    later = store.add_flow(NewJob("later", queue_name="q", delay="1h", children=[NewJob("leaf")]))
    wait_for_state(queue, later, "delayed")
    wait_for_state(queue, root, "waiting")
    stays(lambda: queue.get_job(root.id).attempt == 0)


@pytest.mark.slow
def test_retention_and_removal_lose_no_result_that_a_parent_needs(sync_app):
    store, queue, results = sync_app.store, sync_app.queue(), []
    queue.pause("middle")
    root = store.add_flow(tree(1, 2))
    worker = sync_app.worker(total, lease=0.6, retention=0)
    worker.events.on("completed", lambda event: results.append(event.job.result))
    wait_for_state(queue, root.children[0], "waiting")
    stays(lambda: queue.get_job_counts()["completed"] == 2, 0.5)
    assert queue.clean("completed") == 0
    with pytest.raises(ValueError, match="needed by its parent"):
        queue.remove(root.children[0].children[0].id)
    queue.resume("middle")
    wait_for(lambda: not queue.get_jobs())
    assert results[-1] == 113


def test_no_removal_strands_a_parent(sync_app, sql):
    store, queue = sync_app.store, sync_app.queue()
    whole = store.add_flow(tree(1, 2))
    assert queue.remove(whole.id) and queue.get_jobs() == []
    purged = store.add_flow(tree(1, 2))
    assert queue.purge("leaf") == 2 and states(store, purged) == [
        "failed",
        "failed",
        "cancelled",
        "cancelled",
    ]
    by_sql = store.add_flow(tree(1, 2))
    queue.pause("leaf")
    sync_app.worker(total)
    first, second = by_sql.children[0].children
    sql("update conveyor.jobs set state = 'completed', result = '5' where id = %s", first.id)
    sql("delete from conveyor.jobs where id = %s", second.id)
    assert queue.wait_until_finished(by_sql.id, 3) == 115


def test_a_locked_parent_blocks_no_child_and_runs_later(sync_app, console):
    queue = sync_app.queue()
    root = sync_app.store.add_flow(tree(1, 2))
    console("select from conveyor.jobs where name = 'middle' for update")
    sync_app.worker(total)
    wait_for(lambda: queue.get_job_counts()["completed"] == 2)
    console.commit()
    assert queue.wait_until_finished(root.id, 3) == 113


@pytest.mark.slow
def test_siblings_that_finish_together_on_many_workers_start_each_parent_once(sync_app):
    store, queue, parents = sync_app.store, sync_app.queue(), Recorder()
    for _ in range(3):
        sync_app.worker(
            {"leaf": total, "middle": total, "root": parents},
            store=sync_app.new_store(),
            concurrency=2,
        )
    roots = [store.add_flow(tree(*range(6))) for _ in range(60)]
    wait_for(lambda: queue.get_job_counts()["completed"] == 60 * 8)
    assert sorted(parents.ids) == [root.id for root in roots]
    assert {job.children[0].result for job in parents.jobs} == {25}


@pytest.mark.slow
def test_a_flow_deeper_than_pythons_stack(sync_app):
    chain = NewJob("leaf", 1)
    for _ in range(1100):
        chain = NewJob("link", 1, queue_name="q", children=[chain])
    root = sync_app.store.add_flow(chain)
    sync_app.worker(total)
    assert sync_app.queue().wait_until_finished(root.id, 60) == 1101


def test_retrying_an_ignored_child_holds_its_parent_back_again(sync_app):
    store, queue = sync_app.store, sync_app.queue()
    root = store.add_flow(tree(1, policy="ignore"))
    queue.cancel(leaf := root.children[0].children[0].id)
    assert states(store, root) == ["waiting-children", "waiting", "cancelled"]
    queue.retry(leaf)
    assert states(store, root) == ["waiting-children", "waiting-children", "waiting"]


def test_purge_and_clean_spare_a_flow_that_has_work_in_it(sync_app):
    store, queue = sync_app.store, sync_app.queue()
    begun, failed = store.add_flow(tree(1)), store.add_flow(tree("bad"))
    queue.pause("middle")
    with sync_app.worker(total, start=False):
        wait_for_state(queue, failed, "failed")
    assert queue.purge("root") == 0 and states(store, begun) == [
        "waiting-children",
        "waiting",
        "completed",
    ]
    unfinished = store.add_flow(tree(1, 2))
    queue.cancel(unfinished.children[0].children[0].id)
    assert queue.clean("failed") == 1 and store.get_job(failed.id) is None
    assert states(store, unfinished) == ["failed", "failed", "cancelled", "waiting"]


@pytest.mark.slow
def test_a_locked_parent_of_many_holds_up_no_other_flow(sync_app, console):
    queue = sync_app.queue()
    sync_app.store.add_flow(tree(*[1] * 2100))
    console("select from conveyor.jobs where name = 'middle' for update")
    sync_app.worker(total, concurrency=100)
    wait_for(lambda: queue.get_job_counts()["completed"] == 2100)
    assert queue.wait_until_finished(sync_app.store.add_flow(tree(1)).id, 5) == 111


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("ending", ["snoozes", "fails", "is released", "is rescued"])
@pytest.mark.slow
def test_a_parent_that_was_claimed_waits_for_a_retried_child(sync_app, sql, ending, is_running):
    store, queue, first = sync_app.store, sync_app.queue(), Recorder(is_open=False)
    child = NewJob("child", queue_name="r")
    root = store.add_flow(
        NewJob("root", queue_name="q", children=[child], on_child_failure="ignore", backoff=0)
    )
    children, child_id = sync_app.queue("r"), root.children[0].id
    children.cancel(child_id)

    def handle(job):
        first(job)
        if not is_running and ending != "is released":  # A released handler outlives its worker.
            queue.pause()
        raise Snooze(0) if ending == "snoozes" else ConnectionError()

    if ending == "is rescued":
        sql(
            "update conveyor.jobs set state = 'active', claim = 1, worker_id = 'dead' where name = 'root'"
        )
    else:
        worker = sync_app.worker(handle)
        sync_app.cleanup.callback(first.gate.set)
        wait_for(lambda: first.jobs)
    if is_running:
        assert children.retry(child_id)
    if ending == "is rescued":
        worker = sync_app.worker({"other": total}, lease=0.6)
    elif ending == "is released":
        worker.close(0)
    first.gate.set()
    wait_for(lambda: queue.get_job(root.id).state != "active")
    if not is_running:
        assert children.retry(child_id)
    assert queue.get_job(root.id).state == "waiting-children" and len(first.jobs) <= 1
    worker.close(0)
    queue.resume()
    sync_app.worker(lambda job: job.children[0].state)
    sync_app.worker(total, "r")
    assert queue.wait_until_finished(root.id, PROMPTLY) == "completed"


@pytest.mark.parametrize(
    ("change", "revives"),
    [("failure_cause = null", True), ("failure_cause = null, errors = null", False)],
)
def test_a_parent_with_no_cause_on_record_revives_only_if_it_failed_for_a_child(
    sync_app, sql, change, revives
):
    queue, root = sync_app.queue(), sync_app.store.add_flow(tree(1))
    queue.cancel(leaf := root.children[0].children[0].id)
    sql(f"update conveyor.jobs set {change}")
    queue.retry(leaf)
    assert queue.get_job(root.id).state == ("waiting-children" if revives else "failed")


def test_a_worker_of_the_parents_queue_reports_its_failure_once_with_the_cause(sync_app, caplog):
    queue, events, registry = sync_app.queue(), [], CollectorRegistry()
    for _ in range(2):
        worker = sync_app.worker(total, start=False)
        worker.events.on("failed", events.append)
        instrument(worker, registry=registry)
        worker.start()
    middle = NewJob("middle", queue_name="r", children=[NewJob("leaf", "bad")])
    root = sync_app.store.add_flow(NewJob("root", 7, queue_name="q", children=[middle]))
    sync_app.worker(total, "r", start=False).drain()
    labels = {"queue": "q", "job_name": "root", "outcome": "failed"}
    wait_for(lambda: registry.get_sample_value("conveyor_attempts_total", labels) == 1, PROMPTLY)
    stays(lambda: len(events) == 1, 0.1)
    message = "its child 2 (middle) failed, because job 3 (leaf) failed: Unrecoverable: no good"
    assert isinstance(events[0].error, ChildFailed) and str(events[0].error) == message
    assert events[0].job == queue.get_job(root.id) and events[0].job.errors[-1].message == message
    assert f"job 1 'root' in 'q' failed: ChildFailed: {message!r}" in caplog.text
    assert "job 2 'middle' in 'r' failed: ChildFailed" in caplog.text


def test_explain_gives_the_cause_and_its_text_only_to_a_role_that_reads_errors(new_role, sync_app):
    store, queue = sync_app.store, sync_app.queue()
    root = store.add_flow(tree("bad"))
    sync_app.worker(total, start=False).drain()
    cause = 'It failed because its descendant, job 3 "leaf", failed'
    assert queue.explain(root.id).text.endswith(f'{cause}: "Unrecoverable: no good".')
    store.grant(role := new_role(), "operator")
    operator = sync_app.new_store(changed(sync_app.url, user=role, password="secret"))
    assert operator.explain(root.id).text.endswith(f"{cause}.")


@pytest.mark.slow
def test_a_failure_climbs_a_deep_flow_with_no_worker(sync_app):
    chain = NewJob("leaf")
    for _ in range(1100):
        chain = NewJob("link", queue_name="q", children=[chain])
    queue, root = sync_app.queue(), sync_app.store.add_flow(chain)
    queue.cancel(root.id + 1100)
    [error] = queue.get_job(root.id).errors
    assert error.message == "its child 2 (link) failed, because job 1101 (leaf) was cancelled"


@pytest.mark.slow
def test_counts_are_right_for_flows_that_span_batches(sync_app, sql):
    store, queue = sync_app.store, sync_app.queue()
    wide, begun = store.add_flow(tree(*[1] * 1200)), store.add_flow(tree(1))
    sql(
        "update conveyor.jobs set state = 'completed', claim = 1 where parent_id = %s", begun.id + 1
    )
    assert "with 1,201 jobs below" in cancel(store, None, id=wide.id, dry_run=True).message
    assert "with 1 job below" in cancel(store, None, id=begun.id, dry_run=True).message
    assert "with 2 jobs below" in remove(store, None, id=begun.id, dry_run=True).message
    queue.cancel(wide.id)
    assert queue.retry_jobs(state="cancelled", dry_run=True) == 1202
    assert queue.retry_jobs(state="cancelled") == 1202
    assert queue.purge(dry_run=True) == queue.purge() == 1202
    done = store.add_flow(tree(*[1] * 1200))
    sql("update conveyor.jobs set state = 'completed' where id >= %s", done.id)
    assert queue.clean("completed", dry_run=True) == queue.clean("completed") == 1202


def test_the_worker_role_can_announce_retry_and_prune(new_role, sync_app, sql, caplog):
    sync_app.store.grant(role := new_role(), "worker")
    store = sync_app.new_store(changed(sync_app.url, user=role, password="secret"))
    queue, root = sync_app.queue(store=store), store.add_flow(tree("bad"))
    queue.cancel((keyed := queue.add("a", dedup_key="k")).id)
    assert queue.retry(keyed.id)
    sync_app.worker(total, store=store, retention=0, failed_retention=0, start=False).drain()
    assert f"job {root.id} 'root' in 'q' failed: ChildFailed" in caplog.text
    assert queue.get_job(root.id) is None and queue.get_job(keyed.id) is None
