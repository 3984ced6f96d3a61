"""The Sentry middleware, with the real SDK. It runs in subprocesses, as it patches much."""

import json
import sys
import textwrap

import pytest

from tests.support import ROOT, run

pytestmark = pytest.mark.slow

PRELUDE = """
import asyncio, json, logging, os, signal, threading, time
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from conveyor_pg import *
from conveyor_pg.contrib.sentry import Sentry

class ToFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            with open("sent", "ab", buffering=0) as sent:
                sent.write(b'["%s", %s]\\n' % (item.type.encode(), item.get_bytes()))

sentry_sdk.init(
    transport=ToFile(),
    traces_sample_rate=1,
    auto_enabling_integrations=False,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
)
store = Store(middleware=[Sentry()])
queue = Queue("q", store=store)
SECRET = "hunter" + "2"
"""


@pytest.fixture
def sentry(url, tmp_path):
    """Runs a program, and returns the errors and the root spans that it sent, each by job name."""

    def sentry(main, handlers=""):
        main = textwrap.indent(textwrap.dedent(main), "    ")
        source = f"{PRELUDE}{textwrap.dedent(handlers)}\nif __name__ == '__main__':{main}"
        (tmp_path / "app.py").write_text(source)
        done = run([sys.executable, "app.py"], url, cwd=tmp_path, PYTHONPATH=str(ROOT))
        assert done.returncode == 0, done.stderr
        errors, spans = {}, {}
        for kind, item in map(json.loads, (tmp_path / "sent").read_text().splitlines()):
            if kind == "event":
                name = item.get("tags", {}).get("conveyor_job_name")
                errors.setdefault(name, []).append(item)
            elif kind == "transaction":
                spans[item["transaction"]] = item["contexts"]["trace"]
            elif kind == "span":
                spans |= {span["name"]: span for span in item["items"]}
        return errors, spans

    return sentry


def kinds(errors):
    return {
        name: [event["exception"]["values"][-1]["type"] for event in events]
        for name, events in errors.items()
    }


def test_concurrent_jobs_have_their_own_scopes_and_continue_their_traces(sentry):
    handlers = """
        all_running = threading.Barrier(4)

        def note(job):
            sentry_sdk.set_tag(f"set-by-{job.name}", "yes")
            sentry_sdk.add_breadcrumb(message=job.name, category="mine")

        def in_thread(job):
            note(job)
            all_running.wait(30)
            payload = job.data
            raise KeyError(job.name)

        async def on_loop(job):
            note(job)
            await asyncio.to_thread(all_running.wait, 30)
            raise KeyError(job.name)
    """
    main = """
        sentry_sdk.add_breadcrumb(message="before any job", category="mine")
        with getattr(sentry_sdk, "start_transaction", sentry_sdk.start_span)(name="request"):
            queue.add("t1", SECRET, group="acme", max_attempts=1)
        for name in ("t2", "a1", "a2"):
            assert not queue.add(name, SECRET, max_attempts=1).meta
        handlers = {"t1": in_thread, "t2": in_thread, "a1": on_loop, "a2": on_loop}
        Worker("q", handlers, store=store, concurrency=4).run(until_empty=True)
        sentry_sdk.capture_message("after every job")
    """
    errors, spans = sentry(main, handlers)
    assert "hunter2" not in json.dumps([errors, spans])
    [outside] = errors.pop(None)
    assert not outside.get("tags") and "conveyor" not in outside["contexts"]
    assert kinds(errors) == {name: ["KeyError"] for name in ("t1", "t2", "a1", "a2")}
    for name, [event] in errors.items():
        crumbs = event["breadcrumbs"]["values"]
        assert [crumb["message"] for crumb in crumbs if crumb["category"] == "mine"] == [name]
        assert [tag for tag in event["tags"] if tag.startswith("set-by")] == [f"set-by-{name}"]
        assert event["transaction"] == name
        assert event["contexts"]["trace"]["trace_id"] == spans[name]["trace_id"]
    tags = errors["t1"][0]["tags"]
    wanted = {"job_id": "1", "queue": "q", "attempt": "1", "group": "acme"}
    assert {key: tags[f"conveyor_{key}"] for key in wanted} == wanted and tags["conveyor_worker_id"]
    assert spans["t1"]["parent_span_id"] == spans["request"]["span_id"]
    assert len({span["trace_id"] for span in spans.values()}) == 4


def test_each_failed_attempt_is_captured_once_and_nothing_else_is(sentry):
    handlers = """
        def raising(error):
            def handle(job):
                raise error()
            return handle

        async def cancelled(job):
            await asyncio.to_thread(queue.cancel, job.id)
            await asyncio.sleep(60)

        async def late(job):
            await asyncio.sleep(60)

        def unfit(job: Job[int]): ...
    """
    main = """
        handlers = {
            "retried": raising(KeyError),
            "final": raising(Unrecoverable),
            "exits": raising(SystemExit),
            "snoozed": raising(lambda: Snooze("1h")),
            "suspended": lambda job: Steps().wait_for("approval"),
            "paused": raising(lambda: PauseJobName("1h")),
            "cancelled": cancelled,
            "late": late,
            "unfit": unfit,
        }
        options = {"retried": {"max_attempts": 2, "backoff": 0}, "late": {"timeout": 0.05}}
        for name in handlers:
            queue.add(name, SECRET, **{"max_attempts": 1} | options.get(name, {}))
        store.middleware[:] = [Sentry(send_data=True)]
        Worker("q", handlers, store=store).run(until_empty=True)

        Queue("r", store=store).add("unwatched", max_attempts=1)
        Worker("r", raising(OSError), store=Store()).drain()
    """
    errors, spans = sentry(main, handlers)
    assert kinds(errors) == {
        "retried": ["KeyError", "KeyError"],
        "final": ["Unrecoverable"],
        "exits": ["SystemExit"],
        "late": ["JobTimeout"],
        "unfit": ["PayloadError"],
        None: ["OSError"],
    }
    assert errors["final"][0]["contexts"]["conveyor"]["data"] == "hunter2"
    failed = {name for name, span in spans.items() if "error" in (span.get("status") or "")}
    assert failed - {"exits"} == {"retried", "final", "late"} and "snoozed" in spans


def test_child_processes_and_batches(sentry):
    handlers = """
        def raises(job):
            sentry_sdk.add_breadcrumb(message=job.name, category="mine")
            raise KeyError(job.name)

        def crashes(job):
            sentry_sdk.flush()
            os.kill(os.getpid(), signal.SIGKILL)

        def all_fail(jobs):
            raise OSError

        def one_fails(jobs):
            return [None, ValueError(), None]
    """
    main = """
        for name in ["first", "second", "crashes"] + ["all"] * 3 + ["one"] * 3:
            queue.add(name, SECRET, max_attempts=1)
        handlers = {"first": raises, "second": raises, "crashes": crashes}
        handlers |= {"all": Batch(all_fail), "one": Batch(one_fails)}
        Worker("q", handlers, store=store, isolation="process").run(until_empty=True)
    """
    errors, spans = sentry(main, handlers)
    assert "hunter2" not in json.dumps([errors, spans]) and "all" in spans
    assert len(errors.pop("crashes")) == 1
    assert kinds(errors) == {
        "first": ["KeyError"],
        "second": ["KeyError"],
        "all": ["OSError"],
        "one": ["ValueError"],
    }
    crumbs = errors["second"][0]["breadcrumbs"]["values"]
    assert [crumb["message"] for crumb in crumbs if crumb["category"] == "mine"] == ["second"]
    assert errors["all"][0]["contexts"]["conveyor"]["batch"] == [4, 5, 6]
    assert errors["one"][0]["tags"]["conveyor_job_id"] == "8"
