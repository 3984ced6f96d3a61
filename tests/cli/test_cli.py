import json
import signal
import subprocess
import threading

import pytest

from tests.support import CLI, Recorder, environment, wait_for

HOSTILE = "x\x1b]0;title\x07\x1b[31m\x9b[red]y[/red]\u202e\r\nz"


@pytest.mark.slow
def test_pause_status_resume_history(cli, sync_app):
    assert json.loads(cli("add", "q", "mail", '{"to": "ada"}', "--json").stdout)["id"] == 1
    assert sync_app.queue().get_job(1).data == {"to": "ada"}
    paused = cli("pause", "q", "--job-name", "mail", "--reason", "bounces", "--for", "30m")
    assert "Paused 'mail' in queue 'q'" in paused.stdout and paused.stderr == ""
    cli("pause", "--all", "--hold", "deploy")
    [row] = [line for line in cli("status").stdout.splitlines() if "bounces" in line]
    assert row.split()[:5] == ["q", "mail", "default", "1", "0"] and "in 29m" in row.replace(
        "30m", "29m"
    )
    assert "bounces" in cli("explain", "1").stdout

    resumed = cli("resume", "q", "--job-name", "mail")
    assert resumed.returncode == 0 and "Lifted: 'mail'" in resumed.stdout
    assert "Still paused: every job in every queue" in resumed.stdout
    assert "conveyor-pg resume --all --hold deploy" in resumed.stdout
    assert cli("resume", "q").returncode == 5
    assert "Nothing holds" in cli("resume", "--all", "--force").stdout
    assert cli("resume", "q").returncode == 0
    assert [line.split()[2] for line in cli("history").stdout.splitlines()[2:]] == [
        *["paused"] * 2,
        *["resumed"] * 2,
    ]


@pytest.mark.slow
def test_every_report_has_json(cli, sync_app):
    def report(*arguments):
        return json.loads(cli(*arguments, "--json").stdout)

    worker = sync_app.worker({"other": print})
    job_id = report("add", "q", "a", "--delay", "1h")["id"]
    assert report("pause", "q", "--wait")["job_name"] is None
    assert report("status")["backlog"][0]["delayed"] == 1
    assert report("workers")[0]["id"] == worker.id
    assert report("explain", str(job_id))["obstacles"] == ["paused", "not-due", "no-worker"]
    assert report("resume", "q")["lifted"][0]["hold"] == "default"
    assert [change["action"] for change in report("history", "q")] == ["paused", "resumed"]


@pytest.mark.slow
def test_wait_shows_progress_and_a_timeout_keeps_the_pause(cli, sync_app):
    queue, handler = sync_app.queue(), Recorder(is_open=False)
    queue.add("slow")
    sync_app.worker(handler)
    wait_for(lambda: handler.jobs)
    late = cli("pause", "q", "--wait", "--timeout", "0.1s")
    assert late.returncode == 4 and queue.is_paused()
    assert "Waiting for 1 of 1" in late.stderr and "job 1 'slow'" in late.stderr
    threading.Timer(0.5, handler.gate.set).start()
    assert "Idle" in cli("pause", "q", "--wait").stdout
    assert queue.get_job(1).state == "completed"


@pytest.mark.slow
def test_exit_codes_and_messages(cli, empty_url, sql):
    for arguments, status, message in [
        (["pause"], 2, "exactly one of"),
        (["pause", "q", "--all"], 2, "exactly one of"),
        (["pause", ""], 2, "is empty"),
        (["pause", "q", "--job-name", ""], 2, "is empty"),
        (["pause", "q", "--for", "ages"], 2, "not a duration"),
        (["pause", "q", "--timeout", "5m"], 2, "use --for"),
        (["pause", "q", "--wait", "--timeout", "x"], 2, "not a duration"),
        (["pause", "--worker", "w", "--for", "5m"], 2, "does not apply"),
        (["pause", "--worker", "w"], 6, "no live worker"),
        (["add", "q", "a", "{oops"], 2, "not JSON"),
        (["add", "q", "a", "NaN"], 2, "JSON cannot hold"),
        (["explain", "9"], 6, "no job 9"),
        (["status", "--url", empty_url], 3, "conveyor-pg migrate"),
    ]:
        done = cli(*arguments)
        assert (done.returncode, message in done.stderr) == (status, True), (arguments, done.stderr)
    assert sql("select 1 from conveyor.pause_history union all select 1 from conveyor.jobs") == []
    assert (
        "Did you mean" not in (typo := cli("pause", "typo")).stdout
        and "no job or worker" in typo.stderr
    )


@pytest.mark.slow
def test_users_text_cannot_reach_the_terminal_as_escapes(cli, sync_app):
    sync_app.worker({HOSTILE + "2": print}, HOSTILE)
    sync_app.store.pause_all(actor=HOSTILE, hold=HOSTILE)
    for arguments in [
        ["add", HOSTILE, HOSTILE],
        ["pause", HOSTILE, "--job-name", HOSTILE + "3", "--reason", HOSTILE, "--hold", HOSTILE],
        *(["status"], ["status", "--json"], ["history"], ["workers"], ["explain", "1"]),
        ["resume", HOSTILE, "--job-name", HOSTILE + "3"],
    ]:
        done = cli(*arguments)
        shown = done.stdout + done.stderr
        assert shown and not set(shown) & set("\x1b\x07\x9b\u202e\r"), arguments
        assert "[red]y[/red]" in shown or arguments[0] == "add"
        assert not any(line.startswith("z") for line in shown.splitlines()), arguments


@pytest.mark.slow
def test_status_watch_follows_changes_until_interrupted(url, sync_app):
    command = [*CLI, "status", "--watch"]
    with subprocess.Popen(
        command, env=environment(url), stdout=subprocess.PIPE, text=True
    ) as watch:
        try:
            assert watch.stdout.readline() == "Nothing is paused.\n"
            sync_app.queue().pause(reason="seen live")
            assert any("seen live" in line for line in watch.stdout)
        finally:
            watch.send_signal(signal.SIGINT)
            watch.stdout.read()
    assert watch.returncode == 0
