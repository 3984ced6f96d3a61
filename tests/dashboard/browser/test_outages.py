"""A database that hangs, a reply that is cut, and a proxy that strips a prefix."""

import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
from playwright.sync_api import expect

from conveyor_pg.dashboard import Dashboard, TokenAuth
from conveyor_pg.embedded import free_port
from tests.dashboard.browser.support import IN_BROWSER, act
from tests.proxy import Proxy
from tests.support import changed, need, wait_for
from tests.web import serving

pytestmark = IN_BROWSER

NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{ listen 127.0.0.1:{port}; location /behind/ {{ proxy_pass {upstream}/; }} }}
}}
"""


@contextmanager
def locked(url, table):
    with psycopg.connect(url) as connection:
        connection.execute(f"lock table conveyor.{table}")
        yield


def test_figures_show_their_age_while_the_database_hangs(visit, url):
    page = visit(locale="en-GB")
    with locked(url, "paused_job_names"):
        page.clock.set_system_time(page.evaluate("Date.now()") / 1000 + 14)
        expect(page.locator("#live")).to_have_text(re.compile(r"\d+s old"))
        expect(page.locator("#stale")).to_contain_text("This page is as of")
    expect(page.locator("#live")).to_have_text("Live")
    expect(page.locator("#stale")).to_be_hidden()


def test_a_change_that_waits_for_the_database_says_so_and_is_answered(visit, sync_app, url):
    sync_app.queue().add("a")
    page = visit()
    with locked(url, "paused_job_names"):
        dialog = act(page, "Pause: 'a' in queue 'q'")
        expect(dialog.get_by_text("Sent, and not yet answered")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text("Paused 'a'")


def test_each_slow_change_is_sent_and_answered_and_a_cut_reply_is_unknown(visit, sync_app):
    queue, slow = sync_app.queue(), []
    for name in "abc":
        queue.add(name)
    page = visit()
    page.route(
        "**/api/pause",
        lambda route: (
            route.continue_() if "dry_run" in route.request.post_data else slow.append(route)
        ),
    )
    act(page, "Pause: 'a' in queue 'q'").get_by_role("button", name="Go back").click()
    act(page, "Pause: 'b' in queue 'q'", duration="whenever").get_by_role(
        "button", name="Go back"
    ).click()
    dialog = act(page, "Pause: 'c' in queue 'q'")
    wait_for(
        lambda: page.title() and len(slow) == 3
    )  # Playwright hears of requests only in a call.
    slow[0].continue_(), slow[1].continue_()
    expect(page.locator("#toasts")).to_contain_text("Paused 'a'")
    expect(page.locator(".toast.refused")).to_contain_text(re.compile("Pause 'b'.*not a duration"))
    expect(dialog).to_be_visible()

    slow[2].fetch()
    slow[2].abort("connectionreset")
    expect(dialog.get_by_role("alert")).to_contain_text("not known whether this happened")
    assert [pause.job_name for pause in queue.get_pauses()] == ["a", "c"]


def test_a_reply_that_the_database_loses_is_unknown_and_is_said_in_one_line(visit, sync_app, url):
    queue = sync_app.queue()
    queue.add("a")
    with ThreadPoolExecutor() as elsewhere:  # Playwright has this thread's event loop.
        made = elsewhere.submit(Proxy, int(psycopg.conninfo.conninfo_to_dict(url)["port"]))
    with made.result() as proxy:
        store = sync_app.new_store(
            changed(url, host="127.0.0.1", port=proxy.port, sslmode="disable")
        )
        with serving(Dashboard(store, allow_anyone=True)) as address:
            page = visit()
            page.goto(f"{address}/workers")
            proxy.lose_reply(b"the doomed reason")
            dialog = act(page, "Pause…", queue_name="q", reason="the doomed reason")
            expect(dialog.get_by_role("alert")).to_contain_text("not known whether this happened")
            wait_for(queue.is_paused)
            assert not re.search(r"[\\\t]", dialog.get_by_role("alert").text_content())


def test_it_works_behind_a_proxy_that_strips_a_prefix(visit, sync_app, tmp_path):
    nginx = need(shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), "nginx")
    auth, port = TokenAuth(), free_port()
    sync_app.queue().add("a")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with serving(Dashboard(sync_app.store, authenticate=auth)) as upstream:
        (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream))
        with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
            try:
                wait_for(is_listening)
                page, home = visit(), f"http://127.0.0.1:{port}/behind/"
                page.goto(f"{home}?token={auth.token}")
                expect(page.locator("#charts figure").first).to_be_visible()
                act(page, "Pause: 'a' in queue 'q'")
                expect(page.locator("h1")).to_have_text("1 pause is holding 1 job")
                page.goto(f"{home}history/?utm_source=chat&queue_name=q+")
                assert page.url.startswith(f"{home}history?")
                expect(page.locator("tbody")).to_contain_text("paused")
                page.get_by_role("link", name="Groups").click()
                expect(page).to_have_url(f"{home}groups")
            finally:
                proxy.kill()
