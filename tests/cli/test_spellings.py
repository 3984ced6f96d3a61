"""What people type for a state, a duration, a time or a file of jobs."""

import io
import json
import re
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from conveyor_pg import InvalidValue, _checks
from conveyor_pg.cli import job_file, main


@pytest.fixture
def command(url, tmp_path):
    def command(*words, file=None):
        if file is not None:
            (tmp_path / "jobs.json").write_text(file)
            words += ("--file", str(tmp_path / "jobs.json"))
        return CliRunner().invoke(main, [*words, "--url", url])

    return command


def test_a_duration_is_shown_in_its_largest_units_and_a_setting_is_not_rounded(sync_app, command):
    queue = sync_app.queue()
    queue.add("a")
    queue.pause(), queue.resume(ramp=3000)
    queue.set_breaker("a", within=1.5, cooldown=3605)
    assert re.search(r"in 1\.5s +1h 5s", command("breaker", "q").stdout)
    history = command("history").stdout
    assert "over 50m" in history and "within 1.5s; cooldown 1h 5s" in history
    assert "a timeout of 1.5s" in command("jobs", "update", "1", "--timeout", "1.5").stdout
    old = ("--all-queues", "--state", "failed", "--older-than", "3600", "--dry-run")
    assert "until 1h ago" in command("jobs", "remove", *old).stdout


def test_a_state_may_be_in_capitals_or_spelt_canceled(sync_app, command):
    queue = sync_app.queue()
    for job in [queue.add("a"), queue.add("a")]:
        queue.cancel(job.id)
    for state in ("CANCELLED", "canceled", " Canceled "):
        assert len(queue.get_jobs(state)) == queue.retry_jobs(state=state, dry_run=True) == 2
        assert len(json.loads(command("jobs", "list", "q", "--state", state, "--json").stdout)) == 2
    assert queue.get_jobs("FAILED") == queue.get_jobs("WAITING_CHILDREN") == []
    assert queue.clean("Canceled") == 2
    queue.cancel(queue.add("a").id)
    done = command("jobs", "remove", "--queue", "q", "--state", "CANCELED", "--yes", "--json")
    assert json.loads(done.stdout) == {"changed": 1}


@pytest.mark.parametrize("style", ["postgres", "postgres_verbose", "sql_standard", "iso_8601"])
def test_a_duration_may_be_as_postgresql_prints_it(sql, style):
    sql(f"set intervalstyle = {style}")
    for interval in ("90 s", "1.25 s", "3 days", "1 day 2 h 3 min 4.5 s", "100 h", "2 weeks"):
        query = "select i::text, date_part('epoch', i) from cast(%s as interval) i"
        [(text, seconds)] = sql(query, interval)
        assert _checks.seconds("delay", text) == seconds, text


def test_a_duration_that_could_be_months_is_refused(sync_app, command):
    for text in ("6M", "6 M", "in 1.5M", "1M 2d", "P6M", "p6m", "1 mon", "1 year", "01:30", "P"):
        with pytest.raises(InvalidValue, match=r"ambiguous|not a duration"):
            sync_app.queue().clean("completed", older_than=text)
    assert [_checks.seconds("delay", text) for text in ("6MIN", "6000MS", "1H30M")] == [
        360,
        6,
        5400,
    ]
    done = command(
        "jobs", "remove", "--queue", "q", "--state", "failed", "--older-than", "6M", "-y"
    )
    assert done.exit_code == 2 and "M may mean months" in done.stderr


def test_a_time_in_a_file_may_be_as_postgresql_writes_it(sync_app, command):
    def add(run_at):
        return command("add", "q", file=json.dumps({"name": "a", "run_at": run_at}))

    for end in (
        " 09:00:00+01",
        " 13:30:00.000 +05:30",
        " 08:00 UTC",
        "t08:00z",
        " 09:00 Europe/Paris",
    ):
        assert add(f"2100-01-31{end}").exit_code == 0, end
    assert {job.run_at for job in sync_app.queue().get_jobs()} == {
        datetime(2100, 1, 31, 8, tzinfo=UTC)
    }
    for text in ("2030-01-31 09:00 IST", "2030-11-03 01:30 America/New_York"):
        assert "ambiguous" in add(text).stderr
    assert "not a time" in add("01/02/2030 09:00:00+00").stderr


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_may_be_an_array(sync_app, command, monkeypatch, indent):
    monkeypatch.setattr(job_file, "_BLOCK_CHARS", 3)
    jobs = [{"name": "a", "data": [n, True, "é" * 40, -1.5e-7]} for n in range(3)]
    assert command("add", "q", file=json.dumps(jobs, indent=indent)).exit_code == 0
    stored = sync_app.queue().get_jobs(oldest_first=True)
    assert [{"name": job.name, "data": job.data} for job in stored] == jobs


def test_a_broken_array_adds_nothing(command, sql):
    for text, message in [
        ('[{"name": "a"},\n{"name": ""}]', "line 2, item 2: the job's name is empty"),
        ('[{"name": "a"}', "expected ',' or ']'"),
        ('[{"name": "a"},]', "item 2: malformed"),
        ('[{"name": "a"}]\n[{"name": "a"}]', "line 2: malformed JSON (there is more"),
        ('[{"name": "a", "name": "b"}]', "given twice"),
    ]:
        done = command("add", "q", file=text)
        assert done.exit_code == 2 and message in done.stderr, done.stderr
    assert sql("select id from conveyor.jobs") == []


def test_a_job_in_a_file_that_never_ends_is_refused():
    class Endless(io.StringIO):
        def read(self, size):
            return super().read(size) or "x" * size

    with pytest.raises(InvalidValue, match="16 MiB"):
        list(job_file.JobFile(Endless('{"name": "a", "data": "')))
