"""The one filter: lists, counts, failures by cause, and changes to many jobs."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from conveyor_pg import (
    DatabaseError,
    InvalidType,
    InvalidValue,
    NewJob,
    Queue,
    SearchTimeout,
    Store,
    migrate,
)
from conveyor_pg._ops import search, workers
from conveyor_pg._ops.search import bulk, scan
from conveyor_pg.testing.fixtures import new_database
from tests.support import ROOT, changed, wait_for


def ids(jobs):
    return [job.id for job in jobs]


def fail(sql, job_ids, error="KeyError", ago="0"):
    sql(
        """update conveyor.jobs set state = 'failed', finished_at = now() - %s::interval,
             errors = conveyor.with_error(
               errors, jsonb_build_object('type', %s::text, 'message', 'no ' || id))
           where id = any (%s::bigint[])""",
        *(ago, error, list(job_ids)),
    )


def test_every_part_of_the_filter_narrows_lists_counts_and_changes_alike(app, queue, sql):
    queue.add("bill", {"customer": "cus_7", "items": [1, 2]}, group="acme", meta={"tenant": "a"})
    queue.add("bill", {"customer": "cus_77"}, dedup_key="Invoice-9")
    queue.add("mail", "cus_7", delay="1h", group="acme", ordered=True)
    app.store.add_flow(NewJob("zip", queue_name="other", children=[NewJob("mail", queue_name="q")]))
    fail(sql, [1], "OSError", "3h")
    fail(sql, [1], "KeyError", "3h")
    fail(sql, [2], "OSError")
    hour_ago = datetime.now(UTC) - timedelta(hours=1)
    for where, expected in [
        ({"state": ["failed", "Delayed"]}, [3, 2, 1]),
        ({"job_name": "mail"}, [5, 3]),
        ({"group": "acme"}, [3, 1]),
        ({"data": {"customer": "cus_7"}}, [1]),
        ({"data": {"items": [2]}}, [1]),
        ({"data": "cus_7"}, [3]),
        ({"text": "CUS_7"}, [3, 2, 1]),
        ({"text": "invoice-9"}, [2]),
        ({"text": "no 2"}, [2]),
        ({"text": "message"}, []),
        ({"meta": {"tenant": "a"}}, [1]),
        ({"error": "OSError"}, [2]),
        ({"since": "2h"}, [5, 3, 2]),
        ({"until": hour_ago}, [1]),
        ({"since": "4h", "until": hour_ago.isoformat(), "state": "failed"}, [1]),
        ({"parent_id": 4}, [5]),
        ({"ids": [4, 2, 3, 2, 99], "text": "cus"}, [3, 2]),
        ({"ids": []}, []),
    ]:
        assert ids(queue.get_jobs(**where)) == ids(app.store.get_jobs("q", **where)) == expected
        assert queue.count_jobs(**where) == len(expected), where
        removal = queue.remove_jobs(**where, dry_run=True)
        assert removal + removal.skipped == len(expected), where
    assert app.store.count_jobs() == 5 and app.store.count_jobs(group="acme") == 2
    assert queue.retry_jobs(error="KeyError") == queue.promote_jobs() == 1
    assert app.store.cancel_jobs("__all__", group="acme") == 2
    assert app.store.remove_jobs("q", state=("failed", "cancelled")) == 3
    assert ids(app.store.get_jobs()) == [5, 4]


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII"])
def test_text_is_found_in_any_case_and_is_never_a_pattern(server_url, encoding):
    pairs = [
        ("Émile Žižek", "éMILE žIŽEK"),
        ("Straße", "STRASSE"),
        ("GRÜSSE", "grüße"),
        ("οδυσσεύς", "ΟΔΥΣΣΕΎΣ"),
        ("İzmir", "izmir"),
        ("Дмитрий 東京", "дмитрий 東京"),
        ('say "hi"\n\\d', 'SAY "hi"\n\\D'),
        ("100% (a|b).*_", "% (A|B).*_"),
        ("pasted", '"k": "Pasted"'),
        ("ffiß" * 200, "FFIß" * 200),
    ]
    with new_database(server_url, f"template template0 encoding {encoding} locale 'C'") as url:
        migrate(url, schema="odd name")
        with Store(url, schema="odd name") as store:
            queue = Queue("q", store=store)
            jobs = queue.add_bulk([NewJob("a", {"k": stored}) for stored, _ in pairs])
            for job, (_, sought) in zip(jobs, pairs, strict=True):
                assert ids(queue.get_jobs(text=sought)) == [job.id], sought
            assert queue.count_jobs(text="m.l") == queue.count_jobs(data={"k": "none"}) == 0


def test_a_slip_in_a_filter_never_widens_a_change(sync_app):
    queue, store = sync_app.queue(), sync_app.store
    queue.add("a", {"tags": ["x"]})
    for where, complaint in [
        ({"grop": "acme"}, "did you mean 'group'"),
        ({"group": None}, "group is None"),
        ({"group": ""}, "group is empty"),
        ({"job_name": ""}, "job_name '' is empty"),
        ({"text": " "}, "text is empty"),
        ({"error": ""}, "error is empty"),
        ({"error": KeyError}, "error must be a string"),
        ({"data": {}}, "is empty"),
        ({"data": {"tags": []}}, "is empty"),
        ({"meta": {}}, "meta is empty"),
        ({"state": []}, "state must be one of"),
        ({"state": "failed"}, "state must be one of"),
        ({"ids": "1"}, "a list of job ids"),
        ({"until": "2024"}, "has no unit"),
        ({"since": 1_800_000_000}, "give a datetime"),
        ({"since": "1h", "until": "2h"}, "since is later than until"),
    ]:
        with pytest.raises((InvalidValue, InvalidType), match=complaint):
            queue.cancel_jobs(**where)
    with pytest.raises(InvalidValue, match="for every queue, write '__all__'"):
        store.cancel_jobs(None)
    with pytest.raises(InvalidValue, match="say which jobs to remove"):
        queue.remove_jobs()
    assert queue.cancel_jobs(ids=[]) == 0 and queue.count_jobs("waiting") == 1


@pytest.mark.parametrize("patience", [0, 60])
def test_a_search_that_runs_out_of_time_says_so_and_goes_on(sync_app, sql, monkeypatch, patience):
    for name, value in {
        "PATIENCE": patience,
        "FIRST_EFFORT": 2,
        "LAST_EFFORT": 20,
        "MOST_CANDIDATES": 4,
    }.items():
        monkeypatch.setattr(scan, name, value)
    queue = sync_app.queue()
    queue.add_bulk([NewJob("rare" if n % 5 == 0 else "common", n % 2) for n in range(1, 51)])

    def parts(call, **where):
        shares = []
        while True:
            try:
                yield call(**where, timeout=0)
                break
            except SearchTimeout as stop:
                yield stop.found
                assert f"as far as id {stop.after}" in str(stop) and 0 < stop.share_done < 1
                where["after"] = stop.after
                shares.append(stop.share_done)
        assert shares

    for name, expected in [(None, range(1, 51, 2)), ("rare", range(5, 51, 10))]:
        for oldest_first in (False, True):
            pages = parts(queue.get_jobs, job_name=name, data=1, oldest_first=oldest_first)
            assert [job.id for page in pages for job in page] == sorted(
                expected, reverse=not oldest_first
            )
        assert sum(parts(queue.count_jobs, job_name=name, data=1)) == len(expected)
    assert queue.get_jobs(after=1) == queue.get_jobs(after=2**63 - 1, oldest_first=True) == []
    assert ids(queue.get_jobs(after=2**63 - 1, limit=1)) == [50]
    assert sum(parts(queue.cancel_jobs, data=1, through=40)) == queue.count_jobs("cancelled") == 20


def test_the_manuals_index_spares_a_search_the_scan(sync_app, sql):
    sql("""insert into conveyor.jobs (queue_name, name, data, max_attempts, max_stalls)
           select 'q', 'a', jsonb_build_object('customer', n), 1, 1 from generate_series(1, 6000) n""")
    queue = sync_app.queue()
    with pytest.raises(SearchTimeout):
        queue.get_jobs(data={"customer": 7}, timeout=0)
    manual = (ROOT / "docs/guides/finding.md").read_text().splitlines()
    sql(next(line for line in manual if line.startswith("CREATE INDEX")))
    with sql.transaction():
        assert ids(queue.get_jobs(data={"customer": 7}, timeout=0, connection=sql)) == [7]
        assert sql.value("select pg_stat_get_xact_numscans('conveyor.jobs_by_data'::regclass)") == 1
        assert (
            sql.value("select pg_stat_get_xact_tuples_returned('conveyor.jobs_pkey'::regclass)")
            < 20
        )


def test_each_cause_of_failure_is_found_by_its_filter(sync_app, sql):
    queue, store = sync_app.queue(), sync_app.store
    root = store.add_flow(NewJob("zip", queue_name="q", children=[NewJob("a")]))
    queue.add_bulk([NewJob("a")] * 5 + [NewJob("b", max_stalls=1)])
    fail(sql, [2], ago="2h")
    fail(sql, [3], ago="1h")
    fail(sql, [4], ago="3h")
    fail(sql, [5], " ")
    sql("update conveyor.jobs set state = 'failed' where id = 6")
    sql("update conveyor.jobs set state = 'active', worker_id = 'dead', claim = 1 where id = 8")
    queue.remove(7)
    store._database.run(workers.rescue_jobs("q", 3600))
    sql("select conveyor.advance_flows()")
    sql("update conveyor.jobs set failure_cause = null")  # as release 0.1 leaves it

    failures = queue.get_failures()
    assert [(each.job_name, each.error, each.count) for each in failures] == [
        ("a", "KeyError", 3), ("a", "Unknown", 2), ("b", "Stalled", 1), ("zip", "ChildFailed", 1)
    ]  # fmt: skip
    first = failures[0]
    assert (first.example_id, first.example_message) == (3, "no 3") and failures[
        3
    ].example_id == root.id
    assert (first.first_at, first.last_at) == (
        queue.get_job(4).finished_at,
        queue.get_job(3).finished_at,
    )
    for each in store.get_failures():
        assert (
            store.count_jobs(each.queue_name, "failed", each.job_name, error=each.error)
            == each.count
        )
    assert queue.get_failures("a", since=first.last_at, until=first.last_at)[0].count == 1


def test_a_dry_run_counts_what_the_change_reaches_across_batches(sync_app, sql, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 1)
    queue, store = sync_app.queue(), sync_app.store
    middle = NewJob("a", children=[NewJob("b"), NewJob("b")])
    root = store.add_flow(NewJob("a", queue_name="q", children=[middle, NewJob("b")]))
    late = queue.add("a")

    def change(call, *arguments, **where):
        told, heard = call(*arguments, **where, dry_run=True), []
        done = call(*arguments, **where, on_progress=lambda *progress: heard.append(progress))
        assert (told, vars(told)) == (done, vars(done))
        assert heard == sorted(heard) and heard[-1] == (done, 1)
        return done, done.descendants, done.running, done.skipped

    sql("update conveyor.jobs set state = 'active' where id = %s", late.id)
    assert change(queue.remove_jobs, "b") == (0, 0, 0, 3)
    assert change(queue.cancel_jobs, "a") == (3, 3, 1, 0)
    assert change(queue.retry_jobs, "a", state="cancelled") == (2, 3, 0, 0)
    assert change(queue.remove_jobs, ids=[root.id, late.id]) == (1, 4, 0, 0)
    assert ids(queue.get_jobs()) == [late.id]


@pytest.mark.parametrize("verb", ["retry", "cancel", "promote", "remove"])
def test_a_job_that_stops_matching_before_it_is_locked_is_spared(sync_app, sql, console, verb):
    queue = sync_app.queue()
    edited, other = queue.add_bulk([NewJob("a", "bad", delay="1h")] * 2)
    if verb == "retry":
        fail(sql, [edited.id, other.id])
    state = queue.get_job(edited.id).state
    console("""update conveyor.jobs set data = '"mended"' where id = %s""", edited.id)
    with ThreadPoolExecutor() as pool:
        count = pool.submit(getattr(queue, f"{verb}_jobs"), data="bad")
        wait_for(
            lambda: sql("""select 1 from pg_locks join pg_stat_activity using (pid)
                                where not granted and datname = current_database()""")
        )
        console.commit()
        assert (count.result(), count.result().skipped) == (1, 1)
    assert ids(queue.get_jobs(state)) == [edited.id]


def test_a_worker_may_search_but_an_operator_learns_no_payload(new_role, sync_app, url):
    sync_app.queue().add("a", {"secret": 1}, group="acme", delay="1h")
    stores = {}
    for part in ("worker", "operator"):
        sync_app.store.grant(role := new_role(), part)
        stores[part] = sync_app.new_store(changed(url, user=role, password="secret"))
    assert stores["worker"].promote_jobs("q", group="acme", data={"secret": 1}) == 1
    for where in ({"data": {"secret": 1}}, {"text": "secret"}, {"text": "secret", "ids": [1]}):
        with pytest.raises(DatabaseError, match="permission denied"):
            stores["operator"].count_jobs(**where)


def test_only_a_search_has_a_time_limit_by_default(app, queue, monkeypatch):
    monkeypatch.setattr(search, "SEARCH_TIMEOUT", 0)
    monkeypatch.setattr(scan, "PATIENCE", 0)
    queue.add_bulk([NewJob("a")] * 3)
    assert len(queue.get_jobs("waiting", "a")) == len(app.store.get_jobs(parent_id=None)) == 3
    with pytest.raises(SearchTimeout):
        queue.get_jobs(text="a")
    with pytest.raises(InvalidType, match="'state' is not a filter of this call: use group"):
        queue.purge(state="waiting")
