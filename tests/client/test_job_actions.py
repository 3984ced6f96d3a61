"""The words for actions on one job, which the CLI and the dashboard share."""

import pytest

from conveyor_pg import InvalidValue, NewJob
from conveyor_pg.client.actions import LeftAlone, editing, jobs


def test_a_dry_run_changes_nothing_and_a_refusal_gives_its_reason(sync_app, sql):
    store, queue = sync_app.store, sync_app.queue()
    root = store.add_flow(NewJob("root", queue_name="q", children=[NewJob("a", delay="1h")] * 2))
    child, done = root.children[0], queue.add("a")
    sql("update conveyor.jobs set state = 'completed' where id = %s", done.id)
    before = sql("select * from conveyor.jobs order by id")
    for action, arguments, words in [
        (jobs.cancel, {"id": root.id}, "with 2 jobs below it"),
        (jobs.remove, {"id": root.id}, "for good, with 2 jobs below it"),
        (jobs.promote, {"id": child.id}, "ends the delay"),
        (jobs.retry, {"id": done.id, "completed": True}, "done twice"),
        (jobs.signal, {"id": child.id, "name": "go"}, "not waiting for a signal"),
        (editing.edit, {"id": done.id, "priority": 0, "delay": "5m"}, ": due in 5m. It stays"),
        (editing.add, {"queue_name": "q", "job_name": "typo"}, "Check the spelling"),
    ]:
        reply = action(store, None, dry_run=True, **arguments)
        assert words in " ".join([reply.message, *reply.warnings])
    for action, arguments, words in [
        (jobs.retry, {"id": done.id}, "it is completed"),
        (jobs.remove, {"id": child.id}, "needed by its parent"),
        (jobs.signal, {"id": done.id, "name": "go"}, "has finished"),
        (editing.edit, {"id": done.id, "data_json": "1", "digest": "old"}, "payload has changed"),
        *[
            (editing.edit, {"id": done.id, "data_json": text}, "the payload")
            for text in ("{", "NaN", "1e999", '"\\u0000"', '{"a": 1, "a": 2}', '1, "priority": 2')
        ],
    ]:
        with pytest.raises((LeftAlone, InvalidValue), match=words):
            action(store, None, **arguments)
    assert sql("select * from conveyor.jobs order by id") == before

    queue.pause(reason="stocktaking")
    assert "stocktaking" in jobs.promote(store, None, id=child.id).warnings[0]
    jobs.cancel(store, None, id=root.id)
    assert "with 2 jobs below it" in jobs.retry(store, None, id=root.id).message


def test_a_tree_is_bounded_however_wide_and_deep_its_flow(sync_app):
    deep = NewJob("leaf")
    for _ in range(30):
        deep = NewJob("link", children=[deep])
    wide = [NewJob("branch", children=[NewJob("leaf")] * 12) for _ in range(40)]
    root = sync_app.store.add_flow(NewJob("root", queue_name="q", children=[deep, *wide]))
    branch, shown = jobs.get_flow(sync_app.store, root.id)
    assert len(shown) <= 150 and branch.tallies == [("waiting-children", 41, False)]
    for _ in range(6):
        branch = branch.children[0]
    assert branch.tallies and not branch.children


def test_the_command_line_edits_a_job_runs_it_again_and_shows_its_attempts(sync_app, cli):
    def handle(job):
        job.log(f"trying {job.data}")
        return 1 / job.data

    queue, worker = sync_app.queue(), sync_app.worker(handle, start=False)
    job = queue.add("a", 0, max_attempts=1)
    worker.drain()
    edited = cli("jobs", "update", str(job.id), "--data-file", "-", stdin="4")
    assert "a new payload" in edited.stdout and "stays failed" in edited.stderr
    assert cli("jobs", "retry", str(job.id), "--yes").returncode == 0
    worker.drain()
    lines = cli("jobs", "show", str(job.id)).stdout.splitlines()
    told = [line for line in lines if line.startswith(("attempt 1", "log", "error"))]
    assert [line.split()[0] for line in told] == ["attempt", "log", "error", "attempt", "log"]
    assert worker.id in told[3] and told[-1].endswith("trying 4")
    assert "done twice" in cli("jobs", "retry", str(job.id), stdin="y\n").stderr
    assert queue.get_job(job.id).state == "waiting"
