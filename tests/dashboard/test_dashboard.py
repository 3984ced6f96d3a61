"""The dashboard over HTTP: who gets in, and its JSON API."""

import importlib
import json
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount

from conveyor_pg import AsyncStore, InvalidValue, NewJob, Steps, Unrecoverable
from conveyor_pg.dashboard import Dashboard, TokenAuth
from conveyor_pg.dashboard._changes import CHANGES
from conveyor_pg.dashboard._pages import PAGES, groups
from conveyor_pg.dashboard._reads import READS
from conveyor_pg.embedded import free_port
from tests.support import (
    CLI,
    ROOT,
    Recorder,
    changed,
    engine_url,
    environment,
    kill,
    run,
    wait_for,
    wait_for_state,
)
from tests.web import serving

BIG = 2**63 - 1000


def paths(functions):
    return [function.__name__.replace("_", "-") for function in functions]


def client(base_url, **options):
    return httpx.Client(base_url=base_url, trust_env=False, timeout=30, **options)


@pytest.fixture
def mount(sync_app):
    with ExitStack() as cleanup:

        def mount(store=sync_app.store, **options):
            app = Starlette(routes=[Mount("/deep/down", Dashboard(store, **options))])
            address = cleanup.enter_context(serving(app))
            return cleanup.enter_context(client(f"{address}/deep/down/"))

        yield mount


@pytest.fixture
def web(mount):
    return mount(authenticate=lambda request: "on-call")


def post(web, operation, status=200, **body):
    response = web.post(f"api/{operation}", json=body)
    assert response.status_code == status, response.text
    return response.json()


def test_a_groups_pause_is_named_and_its_button_lifts_only_that_pause(web, sync_app, sql):
    queue = sync_app.queue()
    queue.add("a", group="<acme>"), queue.add("a", group="zeta")
    post(web, "pause", queue_name="q", group="<acme>")
    for page in ("", "history"):
        assert 'of group</span> <bdi class="name">&lt;acme&gt;' in web.get(page).text
    assert web.get("jobs").text.count(">held<") == 1
    buttons = dict(re.findall(r"data-dialog=\"(\w+)\"[^>]*fixed='(.*?)'", web.get("").text))
    post(web, "canary", count=1, **json.loads(buttons["canary"]))

    queue.pause()
    sql("""insert into conveyor.paused_groups (queue_name, group_name, hold, paused_by)
           values ('q', '<acme>', 'job 7', 'order')""")
    for _ in range(2):
        post(web, "resume", **json.loads(buttons["resume"]))
        assert [(p.group, p.hold) for p in queue.get_pauses()] == [
            (None, "default"),
            ("<acme>", "job 7"),
        ]


def test_groups_are_found_by_text_that_looks_like_a_wildcard(web, sync_app):
    queue = sync_app.queue()
    queue.add("a", group="50% off")
    queue.pause(group="all", reason="unpaid")
    assert "50% off" in web.get("groups", params={"containing": "%"}).text
    assert "unpaid" in web.get("groups?containing=all").text


def test_a_state_may_be_in_capitals_or_spelt_canceled(web, sync_app):
    queue = sync_app.queue()
    queue.add("waits")
    queue.cancel(queue.add("unwanted").id)
    found = web.get("api/jobs", params={"state": "CANCELED"}).text
    assert "unwanted" in found and "waits" not in found
    assert "<option selected>cancelled" in web.get("jobs", params={"state": "CANCELED"}).text


def test_it_refuses_to_start_without_a_decision_on_who_gets_in(sync_app):
    for options in ({}, {"authenticate": "ada"}, {"allow_anyone": "false"}):
        with pytest.raises(InvalidValue, match="authenticate="):
            Dashboard(sync_app.store, **options)
    with pytest.raises(InvalidValue, match="at least 16"):
        TokenAuth("short")


@pytest.mark.parametrize(
    "verdict, status", [(None, 401), ("", 401), (True, 500), (RedirectResponse("/login"), 307)]
)
def test_nothing_is_served_to_someone_whom_the_hook_does_not_name(mount, sync_app, verdict, status):
    async def hook(request):
        return verdict

    web = mount(authenticate=hook, store=sync_app.store)
    web.headers["Connection"] = "close"  # as the server does after a 500
    pages = [path.replace("overview", "") for path in paths(PAGES)]
    for path in pages + [f"api/{path}" for path in paths(READS)]:
        assert web.get(path).status_code == status, path
    for path in paths(CHANGES):
        assert web.post(f"api/{path}", json={"queue_name": "q"}).status_code == status, path
    assert sync_app.store.get_pauses() == []


@pytest.mark.slow
def test_the_command_prints_a_link_that_signs_in_on_loopback(url, sync_app):
    command = [*CLI, "dashboard", "--port", "0", "--name", "night shift"]
    with subprocess.Popen(
        command, env=environment(url), stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            link = child.stdout.readline().strip()
            address, port, token = re.fullmatch(
                r"(http://127\.0\.0\.1:(\d+)/)\?token=([\w-]{32})", link
            ).groups()
            with client(address) as browser, client(address) as script:
                for wrong in ("", "?token=", "?token=é", f"?token={token[:-1]}"):
                    assert browser.get(wrong).status_code == 401
                signed_in = browser.get(f"jobs?state=failed&token={token}")
                assert signed_in.headers["location"] == "./jobs?state=failed"
                assert re.search("HttpOnly.*SameSite=lax", signed_in.headers["set-cookie"])
                assert "Nothing is paused" in browser.get("").text
                script.headers["Authorization"] = f"Bearer {token}"
                post(script, "pause", queue_name="q")
            taken = run([*CLI, "dashboard", "--port", port], url)
            assert taken.returncode == 1 and "cannot listen" in taken.stderr
        finally:
            kill(child)
    assert sync_app.store.get_pauses()[0].paused_by == "night shift"


@pytest.mark.slow
def test_the_command_names_a_missing_extra(url):
    script = "import sys; sys.modules['starlette'] = None; from conveyor_pg.cli import main; main()"
    done = run([sys.executable, "-c", script, "dashboard"], url)
    assert done.returncode == 1 and 'pip install ".[dashboard]"' in done.stderr


def test_read_only_shows_no_buttons_and_refuses_every_change(mount, url, sync_app):
    sync_app.queue().pause()
    store = AsyncStore(url)
    web = mount(store, allow_anyone=True, read_only=True)
    page = web.get("").text
    assert "1 pause is" in page and "data-dialog" not in page
    for path in paths(CHANGES):
        assert post(web, path, 403, queue_name="q") == {"error": "This dashboard is read-only."}
    assert sync_app.queue().is_paused()
    store.sync.close()


def test_another_site_cannot_change_anything(web, sync_app):
    own = f"http://{web.base_url.netloc.decode()}"
    for headers, status in [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": own}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ]:
        assert (
            web.post("api/pause", json={"queue_name": "q"}, headers=headers).status_code == status
        )
    assert web.get("api/pause?queue_name=q").status_code == 405
    assert sync_app.store.get_pauses() == []
    assert web.post("api/pause", json={"queue_name": "q"}, headers={"Origin": own}).is_success
    assert "frame-ancestors 'none'" in web.get("").headers["content-security-policy"]


def test_a_mistake_is_named_and_never_widens_a_pause(web, sync_app):
    for body, message in [
        ({}, "queue_name"),
        ({"queue_name": None}, "queue_name"),
        ({"queue_name": "q", "jobname": "a"}, "unknown field `jobname`"),
        ({"queue_name": "q", "job_name": ""}, "is empty"),
        ({"queue_name": "q", "duration": "soon"}, "not a duration"),
    ]:
        assert message in post(web, "pause", 400, **body)["error"]
    assert web.post("api/pause?job_name=a", json={"queue_name": "q"}).status_code == 400
    post(web, "pause", 413, queue_name="q", reason="x" * 70_000)
    assert sync_app.store.get_pauses() == []
    for path, status in {"job?id=1": 404, "job?id=x": 400, "jobs?state=x": 400}.items():
        assert web.get(path).status_code == web.get(f"api/{path}").status_code == status


def test_an_error_page_keeps_the_top_bar_for_those_who_are_signed_in(mount):
    def offered(**options):
        page = mount(**options).get("job?id=1").text
        return 'id="search"' in page, 'data-dialog="pause-any"' in page, "<dialog" in page

    assert offered(allow_anyone=True) == (True, True, True)
    assert offered(allow_anyone=True, read_only=True) == (True, False, False)
    assert offered(authenticate=lambda request: None) == (False, False, False)


def test_a_missing_database_is_said_plainly(mount, sync_app, url):
    nowhere = sync_app.new_store(changed(url, host="127.0.0.1", port=free_port()))
    response = mount(nowhere, allow_anyone=True).get("")
    assert response.status_code == 503 and "cannot connect to PostgreSQL" in response.text


def test_pauses_limits_and_workers_carry_the_signed_in_name(web, sync_app):
    queue, where = sync_app.queue(), {"queue_name": "q", "job_name": "a"}
    queue.add("a")
    queue.every("1h", "tick")
    queue.pause("a", hold="theirs", actor="them")
    post(web, "pause", **where, reason="why", duration=600)
    resumed = post(web, "resume", **where, ramp="1m")
    assert (
        "Still paused" in resumed["warnings"][0]
        and resumed["result"]["lifted"][0]["reason"] == "why"
    )
    assert post(web, "canary", **where, count=1)["result"] == ["1"]
    post(web, "set-limit", **where, concurrency=2, rate="5/s")
    post(web, "set-breaker", **where, within="2m")
    worker = sync_app.worker({"b": Recorder()})
    post(web, "pause-worker", id=worker.id)

    status = web.get("api/status").json()
    assert (status["pauses"][0]["held"], status["breakers"][0]["within"]) == (1, 120)
    assert (status["limits"][0]["rate"], status["workers"][0]["paused_by"]) == ("5/s", "on-call")
    assert web.get("api/names").json() == {"q": ["a", "b"]}
    assert web.get("api/activity?last=5m&points=2").json()[-1]["waiting"] == 1
    assert web.get("api/schedules").json()[0]["every"] == 3600

    post(web, "resume-worker", id=worker.id)
    for operation, body in [
        ("clear-limit", where),
        ("clear-breaker", where),
        ("remove-schedule", {"queue_name": "q", "key": "tick"}),
    ]:
        post(web, operation, **body)
        post(web, operation, 404, **body)
    history = web.get("api/history").json()
    assert [change["actor"] for change in history] == ["them"] + ["on-call"] * 10


def test_jobs_are_read_and_changed_by_ids_that_are_never_rounded(web, sync_app, sql):
    sql(f"alter table conveyor.jobs alter id restart with {BIG}")
    child = NewJob("child", {"id": BIG + 5}, delay="1h")
    sync_app.store.add_flow(NewJob("root", queue_name="q", children=[child]))
    root, child = str(BIG), str(BIG + 1)
    job = web.get(f"api/job?id={child}").json()
    assert (job["id"], job["parent_id"], job["data"]) == (child, root, {"id": BIG + 5})
    assert [job["id"] for job in web.get(f"api/jobs?after={child}").json()] == [root]
    assert web.get(f"api/explain?id={child}").json()["obstacles"] == ["not-due", "no-worker"]
    post(web, "promote", id=child)
    assert "it is waiting" in post(web, "retry", 409, id=child)["error"]
    post(web, "cancel", id=child)
    assert post(web, "retry-failed", queue_name="q")["result"] == 1
    post(web, "cancel", id=root)
    post(web, "retry", id=root)
    assert sync_app.store.get_job(BIG + 1).state == "waiting"


def test_the_charts_mark_pauses_that_have_ended_expired_or_go_on(web, sync_app, sql):
    queue = sync_app.queue()
    queue.pause("ended")
    queue.resume("ended")
    queue.pause("expired", duration=0.01)
    queue.pause("long-ago")
    queue.resume("long-ago")
    queue.pause("going-on")
    sync_app.queue("other").pause("elsewhere")
    sql("""update conveyor.pause_history set happened_at = happened_at - interval '2 h'
           where job_name = 'long-ago'""")
    wait_for(lambda: not queue.is_paused("expired"))

    def marked(query):
        return set(re.findall(r"Paused: &#39;([\w-]+)", web.get(f"charts?{query}").text))

    assert marked("queue_name=q") == {"ended", "expired", "going-on"}
    assert marked("last=6h") == {"ended", "expired", "going-on", "long-ago", "elsewhere"}


def test_every_operation_and_argument_is_in_the_manual():
    rows = dict(re.findall(r"^\| `(?:GET|POST) ([\w-]+)` \|(.*?)\|", manual(), re.M))
    for function in READS + CHANGES:
        row = rows.pop(paths([function])[0]).replace("The filter", "`fields`")
        documented = re.findall(r"`(\w+)", row)
        assert set(documented) == function.__annotations__.keys() - {
            "store",
            "actor",
            "dry_run",
            "return",
        }
    assert rows == {}


def manual():
    return (ROOT / "docs/operations/dashboard.md").read_text("utf-8")


@pytest.mark.slow
def test_the_fastapi_example(url, sync_app, sql, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", engine_url(url, "psycopg").render_as_string(False))
    monkeypatch.setenv("ADMIN_PASSWORD", "open sesame")
    example, queue = importlib.import_module("examples.fastapi_app"), sync_app.queue("emails")
    with serving(example.app) as address, client(address) as web:
        assert web.get("/queues/").headers["www-authenticate"] == "Basic"
        assert web.get("/queues/", auth=("admin", "wrong")).status_code == 401
        web.auth = ("admin", "open sesame")
        assert web.post("/queues/api/pause", json={"queue_name": "emails"}).is_success
        assert [web.post("/users", json={"email": "a@b"}).status_code for _ in "12"] == [201, 409]
        [job] = queue.get_jobs()
        assert "holding 1 job" in web.get("/queues", follow_redirects=True).text
        assert queue.resume().lifted[0].paused_by == "admin"
        wait_for_state(queue, job, "completed")
    assert sql("select * from users") == [("a@b", True)] and sync_app.store.get_workers() == []


def test_a_job_that_waits_for_a_signal_says_so_and_is_not_due(web, sync_app):
    job = sync_app.queue().add("a")
    sync_app.worker(lambda job: Steps().wait_for("<approval>"), start=False).drain()
    page = web.get(f"job?id={job.id}").text
    assert "&lt;approval&gt;" in page and "<dt>Due" not in page and "Run now…" not in page
    assert "9000-01" not in page + web.get("jobs").text + web.get("").text
    assert "waiting for a signal" in web.post("api/promote", json={"id": job.id}).text


def test_a_failed_ordered_job_is_linked_from_its_pause_and_no_canary_is_promised(web, sync_app):
    def handler(job):
        raise Unrecoverable("no")

    sync_app.queue().add_bulk([NewJob("a", group="g", ordered=True)] * 2)
    sync_app.worker(handler, start=False).drain()
    assert 'href="./job?id=1">job 1' in web.get("").text
    canary = post(web, "canary", queue_name="q", group="g", count=1, dry_run=True)
    assert "cannot pass a failed ordered job" in canary["message"]
    assert "go on without it" in post(web, "cancel", id=2, dry_run=True)["message"]


def test_the_operators_role_can_pause_and_is_shown_no_payload_or_error(
    new_role, mount, sync_app, sql, url
):
    def handler(job):
        raise Unrecoverable("a secret")

    role, queue = new_role(), sync_app.queue()
    sql("select conveyor.grant_access(%s, 'operator')", role)
    queue.add_bulk([NewJob("a", "a secret", group="g", ordered=True)] * 2)
    sync_app.worker(handler, start=False).drain()
    web = mount(sync_app.new_store(changed(url, user=role, password="secret")), allow_anyone=True)
    post(web, "pause", queue_name="q")
    refused = {"jobs", "total", "failures", "job", "schedules"}
    for path in paths(PAGES):
        response = web.get(f"{path.replace('overview', '')}?id=1")
        assert response.status_code == (403 if path in refused else 200), path
        assert "a secret" not in response.text


def test_a_page_that_is_costly_to_read_is_not_polled(web, sync_app, monkeypatch):
    queue = sync_app.queue()
    small, large = queue.add("a", "x" * 100_000, group="g"), queue.add("a", "x" * 2_000_000)
    assert "data-still" not in web.get(f"job?id={small.id}").text
    assert "data-still" in web.get(f"job?id={large.id}").text
    monkeypatch.setattr(groups, "QUICK", 0)
    assert "data-still" in web.get("groups").text
