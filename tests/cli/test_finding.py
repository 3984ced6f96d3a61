"""The filter on the command line."""

import json

import pytest
from click.testing import CliRunner

from conveyor_pg import NewJob
from conveyor_pg._ops.search import scan
from conveyor_pg.cli import main
from conveyor_pg.client.actions import bulk
from tests.client.test_search import fail


@pytest.fixture
def command(url):
    return lambda *words, **more: CliRunner().invoke(main, [*words, "--url", url], **more)


def test_failures_lead_to_their_jobs_and_to_a_retry(sync_app, sql, command):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a", {"n": n}, meta={"tenant": f"t={n % 2}"}) for n in range(4)])
    sync_app.queue("other").add("a")
    fail(sql, [1, 2, 3, 5], "Key\x1bError")
    fail(sql, [4], "OSError")
    shown = command("failures").stdout
    assert "job 3: no 3" in shown and "\x1b" not in shown
    causes = json.loads(command("failures", "q", "--since", "1h", "--json").stdout)
    assert [(each["error"], each["count"]) for each in causes] == [
        ("Key\x1bError", 3),
        ("OSError", 1),
    ]
    found = command("jobs", "list", "--data", '{"n": 1}', "--meta", "tenant=t=1", "--json").stdout
    assert [job["id"] for job in json.loads(found)] == [2]
    assert command("jobs", "count", "--state", "failed", "--state", "active").stdout == "5\n"

    retry = ("jobs", "retry", "--error", "Key\x1bError")
    assert "This retries 4 jobs" in command(*retry, "--all-queues", "--dry-run").stdout
    assert command(*retry, "--queue", "q", "--dry-run", "--json").stdout.split() == [
        "{",
        '"would_change":',
        "3",
        "}",
    ]
    done = command(*retry, "--queue", "q", input="y\n", env={"FORCE_COLOR": "1", "TERM": "xterm"})
    assert done.stdout.endswith("Retried 3 jobs.\n") and "100%" in done.stderr
    assert queue.count_jobs("waiting") == 3


def test_a_change_names_descendants_and_refuses_a_slip(sync_app, command):
    sync_app.store.add_flow(
        NewJob("root", queue_name="q", children=[NewJob("leaf", delay="1h")] * 2)
    )
    for words in (
        ["cancel"],
        ["cancel", "--text", "root"],
        ["cancel", "1", "--text", "root"],
        ["cancel", "--queue", ""],
        ["cancel", "--queue", "q", "--all-queues"],
        ["cancel", "--queue", "q", "--group", ""],
        ["cancel", "--queue", "q", "--data", "null"],
        ["cancel", "--queue", "q", "--data", "{oops"],
        ["cancel", "--queue", "q", "--meta", "tenant"],
        ["remove", "--queue", "q", "--state", "waiting", "--older-than", "1d"],
    ):
        assert command("jobs", *words, "--yes").exit_code == 2, words
    assert command("jobs", "count", "--data", "null").exit_code == 2
    assert command("jobs", "promote", "2", "--dry-run").exit_code == 0
    assert command("jobs", "promote", "--queue", "q", "-y").stdout == "Promoted 2 jobs.\n"
    asked = command("jobs", "cancel", "--queue", "q", "--text", "ROOT", input="y\n")
    assert "1 job and 2 descendants" in asked.stderr and "Cancelled 1 job and 2" in asked.stdout
    remove = ("jobs", "remove", "--all-queues", "--state", "cancelled", "-y", "--older-than")
    assert "Removed 0 jobs" in command(*remove, "3600").stdout
    assert "Removed 3 jobs" in command(*remove, "0s").stdout


def test_part_of_an_answer_never_looks_like_the_whole(sync_app, command, monkeypatch):
    monkeypatch.setattr(scan, "PATIENCE", 0)
    sync_app.queue().add_bulk([NewJob("a")] * 3)
    part = command("jobs", "count", "q", "--timeout", "0")
    assert (part.exit_code, part.stdout) == (4, "at least 1\n") and "--after 3" in part.stderr
    assert command("jobs", "count", "q", "--after", "3").stdout == "2\n"
    assert command("jobs", "list", "--text", "z", "--timeout", "0").stdout == "None so far.\n"
    part = command("jobs", "list", "q", "--timeout", "0", "--json")
    assert [job["id"] for job in json.loads(part.stdout)["found"]] == [3]


def test_the_dashboard_spares_what_the_command_line_spares(sync_app, sql, command):
    root = sync_app.store.add_flow(NewJob("root", queue_name="q", children=[NewJob("leaf")]))
    fail(sql, [root.id])
    remove = bulk.REMOVE.as_action()
    reply = remove(sync_app.store, None, queue_name="q", state="failed")
    done = command("jobs", "remove", "--queue", "q", "--state", "failed", "-y")
    assert reply.message == done.stdout.strip() == "Removed 0 jobs."
    assert "still has work" in reply.warnings[0] and reply.warnings[0] in done.stderr
    ticked = remove(sync_app.store, None, queue_name="q", state="failed", ids=[root.id])
    assert ticked.message.startswith("Removed 1 job and 1 descendant")
