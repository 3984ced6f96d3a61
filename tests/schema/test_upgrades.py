"""What every migration must pass: a full database of each release upgrades with nothing changed."""

import json
import re

import pytest

from conveyor_pg import migrate
from conveyor_pg.values.job import STATES
from tests.conftest import Sql
from tests.releases import FOLDER, read_everything
from tests.support import ROOT, App, changed, dump, wait_for

CHANGELOG = (ROOT / "CHANGELOG.md").read_text("utf-8")


@pytest.fixture(params=sorted(FOLDER.glob("*.sql")), ids=lambda path: path.stem)
def release(request):
    return request.param


@pytest.fixture
def old(release, empty_url):
    with Sql.connect(empty_url, autocommit=True) as restoring:
        script = release.read_text("utf-8")
        if not restoring("select 1 from pg_settings where 'lz4' = any (enumvals)"):
            script = re.sub(r".* SET COMPRESSION lz4;", "", script)  # as the migration does there
        restoring.execute(script)
    app = App(changed(empty_url, options="-c timezone=UTC"))
    with app.cleanup:
        yield app


def within(stored, now):
    """`now`, without the fields that have been added since `stored`."""
    if isinstance(stored, dict):
        return {key: within(stored[key], now[key]) for key in stored}
    if isinstance(stored, list):
        return [within(*pair) for pair in zip(stored, now, strict=True)]
    return now


def test_every_row_and_everything_that_the_api_reads_is_unchanged(old, release):
    with Sql.connect(old.url, autocommit=True) as sql:
        tables = sql("""select table_name, string_agg(quote_ident(column_name), ', ')
                        from information_schema.columns join pg_tables
                          on (schemaname, tablename) = (table_schema, table_name)
                        where table_schema = 'conveyor' and table_name <> 'conveyor_pg_version'
                        group by 1""")

        def rows():
            query = "select ({1})::text from conveyor.{0} order by 1"
            return {table[0]: sql(query.format(*table)) for table in tables}

        before = rows()
        migrate(old.url)
        assert rows() == before
    stored = json.loads(release.with_suffix(".json").read_text())
    assert all(stored.values()) and {job["state"] for job in stored["jobs"]} == set(STATES)
    assert within(stored, read_everything(old.store)) == stored


@pytest.mark.slow
def test_the_upgraded_schema_is_that_of_a_new_install(old, url):
    """So a released revision cannot be edited."""
    migrate(old.url)
    assert dump(old.url, "--schema-only") == dump(url, "--schema-only")


@pytest.mark.slow
def test_work_goes_on_from_where_it_stood(old):
    migrate(old.url)
    emails, frozen, ran = old.queue("emails"), old.queue("frozen ❄"), []
    assert all(emails.add("send", dedup_key=key).is_duplicate for key in ("window", "waiting"))
    for queue in (emails, frozen):
        old.worker(lambda job: ran.append(job.data), queue.name, lease=3)
    wait_for(lambda: len(ran) == 3)
    assert sorted(ran) == ["active", "canary", "waiting"]
    emails.resume("held")
    wait_for(lambda: ran[3:] == [2, None])  # the flow's last child, and then its parent
    assert [job.data for job in frozen.get_jobs("waiting")] == ["held"]


def test_the_changelogs_statements_erase_the_error_text_that_a_breaker_stored(old):
    migrate(old.url)
    calls = old.queue("calls")
    calls.resume("breaks", hold="breaker")
    calls.pause("breaks", hold="breaker", reason="note: by hand")
    assert "it broke" in repr(calls.get_pause_history())
    with Sql.connect(old.url, autocommit=True) as sql:
        sql(re.search(r"(?s)UPDATE conveyor.pause_history.*?```", CHANGELOG)[0].rstrip("`"))
    reasons = {change.reason for change in calls.get_pause_history("breaks")}
    assert reasons >= {"RuntimeError", "note: by hand"} and "it broke" not in repr(reasons)
