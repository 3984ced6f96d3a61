import json

import pytest

from conveyor_pg import NewJob
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_for_state


def fill(sql, count, state, name="a", age="0"):
    sql(
        """insert into conveyor.jobs (queue_name, name, state, attempt, finished_at)
           select 'q', %s, %s, 10, now() - %s::interval from generate_series(1, %s)""",
        *(name, state, age, count),
    )


@pytest.mark.parametrize("oldest_first", [False, True])
def test_paging_is_stable_while_jobs_come_and_go(queue, oldest_first):
    ids = [
        job.id
        for job in queue.add_bulk([NewJob("ab"[n % 2]) for n in range(50)])
        if job.name == "a"
    ]
    seen, after = [], None
    while page := queue.get_jobs("waiting", "a", limit=7, after=after, oldest_first=oldest_first):
        seen += [job.id for job in page]
        after = page[-1].id
        queue.remove(page[0].id)
        queue.add("b" if oldest_first else "a")
    assert seen == sorted(ids, reverse=not oldest_first)
    with pytest.raises(ValueError, match="state must be one of"):
        queue.get_jobs("paused")


def test_promote_and_change_priority(app, queue):
    handler = Recorder()
    first, second, delayed = queue.add_bulk([NewJob("a"), NewJob("a"), NewJob("a", delay="1h")])
    assert queue.change_priority(second.id, -1) and not queue.promote(first.id)
    app.worker(handler)
    wait_for(lambda: handler.ids == [second.id, first.id])
    assert not app.queue("other").promote(delayed.id) and queue.promote(delayed.id)
    wait_for_state(queue, delayed, "completed", PROMPTLY)
    assert not queue.change_priority(delayed.id, 1)


@pytest.mark.parametrize("by", ["python", "psql"])
@pytest.mark.slow
def test_retrying_a_names_failed_jobs_lifts_no_pause(app, queue, sql, psql, by):
    fill(sql, 2500, "failed")
    fill(sql, 3, "failed", "b")
    handler = Recorder()
    app.worker(handler, concurrency=100)
    queue.pause("a")
    assert queue.retry_jobs("a", dry_run=True) == 2500
    assert (
        queue.retry_jobs("a")
        if by == "python"
        else int(psql("select conveyor.retry_jobs('q', 'a')").stdout)
    ) == 2500
    stays(lambda: not handler.jobs)
    queue.resume("a")
    wait_for(lambda: queue.get_job_counts()["completed"] == 2500)
    assert queue.get_job_counts()["failed"] == 3 and {job.attempt for job in handler.jobs} == {1}


def test_clean_purge_and_remove_take_only_what_they_name(app, queue, sql):
    fill(sql, 1500, "completed", age="2h")
    fill(sql, 2, "completed")
    fill(sql, 3, "failed", age="2h")
    handler = Recorder(is_open=False)
    running = queue.add("a")
    app.worker(handler)
    wait_for(lambda: handler.jobs)
    queue.add_bulk([NewJob("a"), NewJob("a", delay="1h"), NewJob("b")] * 600)
    retrying = queue.add("a", delay="1h")
    sql("update conveyor.jobs set claim = 1 where id = %s", retrying.id)
    queue.pause("a")
    assert queue.clean("completed", older_than="1h") == 1500
    assert queue.purge("a", dry_run=True) == queue.purge("a") == 1200
    with pytest.raises(ValueError, match="is running"):
        queue.remove(running.id)
    with pytest.raises(ValueError, match="one of completed, failed or cancelled, not 'waiting'"):
        queue.clean("waiting")
    counts = {state: count for state, count in queue.get_job_counts().items() if count}
    assert counts == {"completed": 2, "failed": 3, "active": 1, "waiting": 600, "delayed": 1}
    assert queue.is_paused("a") and queue.remove(retrying.id) and not queue.remove(retrying.id)


@pytest.mark.slow
def test_a_purge_beside_workers_deletes_or_leaves_each_job_to_run_once(sync_app):
    queue, handler = sync_app.queue(), Recorder()
    queue.add_bulk([NewJob("a")] * 20_000)
    sync_app.worker(handler, concurrency=10)
    wait_for(lambda: handler.jobs)
    purged = queue.purge()
    queue.wait_until_idle(timeout=10)
    assert purged and purged + len(set(handler.ids)) == 20_000 == purged + len(handler.ids)


@pytest.mark.slow
def test_the_jobs_commands_say_how_many_and_ask_first(cli, sync_app, sql):
    queue = sync_app.queue()
    fill(sql, 3, "failed")
    sql("""update conveyor.jobs set data = '{"k": "\\u001b[31m"}', errors = '[{"type": "E", "message": "boom",
           "at": "2030-01-01T00:00:00Z", "traceback": "line one\\nline two"}]'""")
    assert [
        job["id"] for job in json.loads(cli("jobs", "list", "q", "--after", 3, "--json").stdout)
    ] == [2, 1]
    assert cli("jobs", "list", "q", "--state", "failed").stdout.count("E: boom") == 3
    shown = cli("jobs", "show", 1).stdout
    assert "line two" in shown and "\x1b" not in shown

    for arguments in (["remove", "--queue", "q", "--state", "failed"], ["retry", "--queue", "q"]):
        for answer in ("n\n", ""):
            declined = cli("jobs", *arguments, stdin=answer)
            assert declined.returncode == 1 and "3 jobs" in declined.stderr
    assert queue.get_job_counts()["failed"] == 3
    assert "Retried 3 jobs." in cli("jobs", "retry", "--queue", "q", stdin="y\n").stdout
    assert cli("jobs", "cancel", 1, 2, "--yes").returncode == 0
    assert cli("jobs", "cancel", 1, "--yes").returncode == 1
    assert cli("jobs", "remove", 1, 99, "--yes").returncode == 6
    assert cli("jobs", "remove", 1, "--yes").returncode == 0
    assert cli("jobs", "remove", "--queue", "q", "--yes").returncode == 2
    assert cli("jobs", "remove", "--queue", "q", "--state", "unstarted", "--yes").returncode == 0
    assert [(job.id, job.state) for job in queue.get_jobs()] == [(2, "cancelled")]

    queue.cron("@daily", "report")
    assert "@daily (UTC)" in cli("schedules").stdout
    assert json.loads(cli("schedules", "q", "--remove", "report", "--yes", "--json").stdout) == []


LINES = [
    '{"name": "a", "data": {"text": "é\u2028"}}',
    '{"name": "b", "run_at": "2100-01-01T00:00:00Z", "dedup_key": "k"}',
    '{"name": "b", "dedup_key": "k"}',
]


@pytest.mark.parametrize(
    "text",
    ["\n".join(LINES), "\ufeff" + "\r\n".join(LINES) + "\r\n", "\n" + "\n \n".join(LINES) + "\n\n"],
)
@pytest.mark.slow
def test_a_file_loads_the_same_however_it_was_saved(cli, sync_app, tmp_path, text):
    (tmp_path / "jobs.jsonl").write_bytes(text.encode())
    done = cli("add", "q", "--file", tmp_path / "jobs.jsonl", "--priority", 3)
    assert (done.stdout, done.stderr) == ("Added 2 jobs, and skipped 1 duplicate.\n", "")
    assert [
        (j.name, j.data, j.state, j.priority) for j in sync_app.queue().get_jobs(oldest_first=True)
    ] == [
        ("a", {"text": "é\u2028"}, "waiting", 3),
        ("b", None, "delayed", 3),
    ]


@pytest.mark.slow
def test_a_bad_line_is_named_and_nothing_is_added(cli, sql):
    for line, problem in [
        ("{oops", "malformed"),
        ('["a"]', 'a "name"'),
        ('{"name": "a", "prio": 1}', "no job option 'prio'"),
        ('{"name": "a", "data": "\\u0000"}', "NUL"),
        ('{"name": "a", "run_at": "2100-01-01"}', "no time zone"),
    ]:
        done = cli("add", "q", "--file", "-", stdin=f"{LINES[0]}\n\n{line}\n{LINES[0]}\n")
        assert done.returncode == 2 and "line 3: " in done.stderr and problem in done.stderr, (
            done.stderr
        )
    assert sql("select * from conveyor.jobs") == []
