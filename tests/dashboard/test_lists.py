"""The filter over HTTP: lists, totals, failures, bulk changes and export."""

import csv
import html
import io
import json
import re

import httpx
import pytest

from conveyor_pg import NewJob
from conveyor_pg._ops.search import bulk, scan
from conveyor_pg.client import listing
from conveyor_pg.client.export import export_jobs
from conveyor_pg.client.filters import Selection
from conveyor_pg.dashboard import Dashboard
from conveyor_pg.dashboard._pages import lists
from conveyor_pg.errors import DatabaseError
from tests.web import serving


@pytest.fixture
def web(sync_app):
    with (
        serving(Dashboard(sync_app.store, allow_anyone=True)) as address,
        httpx.Client(base_url=address, trust_env=False, timeout=30) as client,
    ):
        yield client


def fail(sql, where, error="KeyError", message="no such key"):
    errors = json.dumps([{"type": error, "message": message, "at": "2030-01-01T00:00:00Z"}])
    sql(
        f"update conveyor.jobs set state = 'failed', finished_at = now(), errors = %s where {where}",
        errors,
    )


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def listed(response):
    return [int(each) for each in re.findall(r'aria-label="Tick job (\d+)"', response.text)]


def follow(web, response, label):
    [url] = re.findall(rf'(?:href|data-refresh)="([^"]*)">{label}', response.text)
    return web.get(html.unescape(url))


def test_one_filter_lists_counts_and_groups_failures(web, sync_app, sql):
    queue = sync_app.queue()
    for n in range(4):
        queue.add("a", {"n": n, "who": "Åsa"}, group=f"g{n % 2}", meta={"tenant": f"t{n}"})
    fail(sql, "id < 4")
    for query, ids in [
        ({"state": "Failed,waiting", "text": " åSA "}, [4, 3, 2, 1]),
        ({"job_name": " a ", "group": "g1 ", "error": "KeyError", "since": "1h"}, [2]),
        ({"data": '{"n": 2}', "meta": '{"tenant": "t2"}', "queue_name": " "}, [3]),
        ({"ids": "1, 4", "until": "2100-01-01T00:00:00Z"}, [4, 1]),
    ]:
        assert [int(job["id"]) for job in web.get("api/jobs", params=query).json()] == ids
        assert web.get("api/count", params=query).json() == len(ids)
        assert listed(web.get("jobs", params=query)) == ids
    [cause] = web.get("api/failures?group=g0").json()
    assert (cause["error"], cause["count"], cause["example_id"]) == ("KeyError", 2, "3")

    assert "data must be JSON" in web.get("api/count?data=cus_7").json()["error"]
    page = web.get("jobs?data=cus_7")
    assert "data must be JSON" in words(page) and 'value="cus_7"' in page.text
    assert "Retry all" not in page.text and "api/export" not in page.text


def test_a_list_stays_small_flags_running_jobs_and_leads_to_whole_errors(web, sync_app, sql):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a", data) for data in ("x" * 15_000_000, {"note": "y" * 50_000}, None)])
    fail(sql, "id = 2", message="z" * 5000)
    sql("""update conveyor.jobs set state = 'active', worker_id = 'dead', cancel_requested = true
           where id = 3""")
    page = web.get("jobs")
    assert len(page.content) < 50_000 and "job?id=2#errors" in page.text
    for text in ("A large payload", '{"note": "yyy', "Asked to stop", "Its worker is gone"):
        assert text in words(page)
    assert "job?id=2#errors" in web.get("failures").text

    markup = "'\"><i>"
    queue.add(markup, markup, group=markup)
    fail(sql, "id = 4", markup, markup)
    for path in ("jobs", "failures", "total"):
        page = web.get(path, params={"text": "<i>", "error": markup})
        assert page.is_success and "<i>" not in page.text and "No such" not in page.text


def test_a_search_that_stops_says_so_and_goes_on(web, sync_app, sql, monkeypatch):
    sync_app.queue().add_bulk([NewJob("a", data) for data in ("needle", "hay", "hay", "needle")])
    fail(sql, "true")
    monkeypatch.setattr(scan, "PATIENCE", 0)  # Each statement opens one job.
    monkeypatch.setattr(lists, "FIRST_TRY", 0.000001)
    page = web.get("jobs?text=needle")
    assert listed(page) == [4] and "The search stopped at job 4, 25% of the way" in words(page)
    assert "data-still" in page.text and listed(follow(web, page, "Go on searching")) == [1]
    total = web.get("total?text=needle")
    assert "At least 1 " in words(total)
    assert words(follow(web, total, "Go on counting")).startswith("2 jobs")
    causes = web.get("failures?text=needle")
    assert "At least 1 failed job" in words(causes)
    assert " 2 failed jobs, with 1 cause" in words(follow(web, causes, "Search for longer"))
    stopped = web.get("api/count?text=needle&timeout=0.000001")
    assert stopped.status_code == 503
    assert (stopped.json()["found"], stopped.json()["after"]) == (1, "4")


def test_a_bulk_change_goes_on_in_steps_and_spares_later_jobs(web, sync_app, monkeypatch):
    queue = sync_app.queue()
    sync_app.store.add_flow(NewJob("a", queue_name="q", children=[NewJob("child")] * 2))
    queue.add_bulk([NewJob("a", delay="1h")] * 3)

    def post(verb, **body):
        return web.post(f"api/{verb}-jobs", json={"queue_name": "q"} | body).json()

    for body, problem in [
        ({"queue_name": None}, "give a queue_name"),
        ({"group": None}, "group is None"),
        ({"text": ""}, "is empty"),
        ({"jobname": "a"}, "unknown field"),
        ({"next": "7"}, "earlier reply"),
    ]:
        assert problem in post("cancel", **body)["error"]
    assert "say which jobs" in post("remove")["error"]
    assert post("promote", ids=["4", "1"])["warnings"] == [
        "Left alone: 1 job of those chosen, gone or in another state."
    ]

    reply = post("cancel", job_name="a", dry_run=True)
    assert "cancels 4 jobs and 2 descendants, 6 in all" in reply["message"]
    later, messages = queue.add("a"), []
    monkeypatch.setattr(bulk, "BATCH", 1)
    while reply["result"]["next"]:
        reply = post("cancel", job_name="a", timeout=0.000001, next=reply["result"]["next"])
        messages.append(reply["message"])
    assert "so far" in messages[0]
    assert messages[-1] == "Cancelled 4 jobs and 2 descendants, 6 in all."
    assert [job.id for job in queue.get_jobs("waiting")] == [later.id]
    assert post("retry")["result"]["count"] == 0
    assert post("retry", ids=[5])["message"] == "Retried 1 job."
    assert "5 in all" in post("remove", state=["cancelled"], queue_name="__all__")["message"]


def test_an_export_has_every_match_and_a_spreadsheet_reads_it_as_text(
    web, sync_app, sql, monkeypatch
):
    big = 2**53 + 1
    sql(f"alter table conveyor.jobs alter id restart with {big}")
    risky = ["=1+1", "+1", "-1", "@A1", "007", "1e5", "TRUE", "MAR-1", "'x", "＝1"]  # noqa: RUF001
    plain = ["Åsa 日本語", 'a,"b"', "marketing"]
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a", {"n": big}, group=group) for group in risky + plain])
    queue.add_bulk([NewJob("a", ["😀" * 20_000], group="a;=1"), NewJob("other")])
    monkeypatch.setattr(listing, "PAGE", 4)
    monkeypatch.setattr(listing, "BYTES_AT_ONCE", 100)

    jobs = [json.loads(line) for line in web.get("api/export?job_name=a").content.splitlines()]
    assert [job["group"] for job in jobs] == [*risky, *plain, "a;=1"]
    assert (jobs[0]["id"], jobs[0]["data"]) == (str(big), {"n": big})
    response = web.get("api/export?job_name=a&format=csv")
    assert response.content.startswith(b"\xef\xbb\xbf")
    rows = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))
    assert [row["group"] for row in rows] == [f"'{each}" for each in risky] + plain + ["a;'=1"]
    assert (rows[0]["id"], rows[0]["data"]) == (f"'{big}", f'{{"n":{big}}}')
    assert rows[-1]["data"].endswith("CUT: JSON Lines has all 20,004 characters")
    assert web.get("api/export?since=never").status_code == 400


def test_a_filter_keeps_the_spaces_that_a_name_may_end_in(sync_app, web):
    wide = "acme\N{IDEOGRAPHIC SPACE}"
    sync_app.queue().add_bulk([NewJob("a", group=group) for group in ("acme", wide)])
    found = web.get("api/jobs", params={"group": f" {wide} "}).json()
    assert [job["group"] for job in found] == [wide]


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_an_export_that_fails_says_so_in_its_last_line(sync_app, sql, monkeypatch, format):
    sync_app.queue().add_bulk([NewJob("a")] * 3)
    monkeypatch.setattr(listing, "PAGE", 2)
    chunks = export_jobs(listing.read_all(sync_app.store, Selection.parse({})), format)
    next(chunks)
    sql("alter table conveyor.jobs rename to gone")
    assert b"INCOMPLETE: this export stopped after 2 of its jobs" in next(chunks).splitlines()[1]
    with pytest.raises(DatabaseError):
        next(chunks)
