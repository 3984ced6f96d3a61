"""Rights that a database hands out by default, or that a restore loses."""

import psycopg
import pytest

from conveyor_pg import NewJob, Steps, Store, migrate
from conveyor_pg.doctor import examine
from tests.conftest import Sql
from tests.support import App, Recorder, changed, dump_script, wait_for_state

RUNNABLE = """select proname from pg_proc
              where pronamespace = 'conveyor'::regnamespace and prosecdef
                and has_function_privilege(%s, oid, 'execute') order by 1"""


def access_finding(url, **options):
    return next(finding for finding in examine(url, **options) if finding.check == "access")


def assert_cannot_pause_or_resume(url, role):
    with Sql.connect(changed(url, user=role, password="secret"), autocommit=True) as sql:
        for statement in (
            "insert into paused_job_names (queue_name) values ('__all__')",
            "delete from paused_job_names",
            "table paused_job_names",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                sql(statement)


@pytest.mark.parametrize("scope", ["in schema public", ""])
@pytest.mark.slow
def test_default_privileges_open_nothing(new_role, empty_url, sql, scope):
    anonymous = new_role()
    with Sql.connect(empty_url, autocommit=True) as admin:
        for kind in ("tables", "functions"):
            admin(f"alter default privileges {scope} grant all on {kind} to {anonymous}")
        migrate(empty_url, revision="0001")
        migrate(empty_url)
        assert admin(RUNNABLE, anonymous) == sql(RUNNABLE, "public")
    assert_cannot_pause_or_resume(empty_url, anonymous)
    assert access_finding(empty_url).remedy is None


def test_a_later_grant_on_all_of_public_opens_nothing(new_role, url, sql):
    sql(f"grant all on all tables in schema public to {(anonymous := new_role())}")
    assert_cannot_pause_or_resume(url, anonymous)


def test_no_trigger_function_can_be_borrowed_for_another_table(sql):
    assert not sql("""select proname from pg_proc
        where pronamespace = 'conveyor'::regnamespace and prosecdef
          and prorettype = 'trigger'::regtype and has_function_privilege('public', oid, 'execute')""")


@pytest.mark.slow
def test_the_doctor_sees_what_a_restore_opened_and_a_grant_closes_it(
    new_role, url, empty_url, sql, psql
):
    assert psql(dump_script(url, "--no-acl"), empty_url).returncode == 0
    finding = access_finding(empty_url)
    assert "PUBLIC may use" in finding.message and "conveyor.set_breaker" in finding.message
    assert "conveyor-pg grant" in finding.remedy
    with Store(empty_url) as store, Sql.connect(empty_url) as restored:
        store.grant(new_role(), "producer")
        assert restored(RUNNABLE, "public") == sql(RUNNABLE, "public")
    assert access_finding(empty_url).remedy is None


def test_an_applications_functions_in_our_schema_are_left_alone(new_role, empty_url):
    with Sql.connect(empty_url, autocommit=True) as sql, Store(empty_url, schema="public") as store:
        sql("create function theirs() returns int security definer return 1")
        migrate(empty_url, schema="public")
        store.grant(new_role(), "producer")
        assert sql.value("select has_function_privilege('public', 'theirs()', 'execute')")


@pytest.mark.slow
def test_the_parts_work_where_functions_are_closed_by_default(new_role, empty_url):
    with Sql.connect(empty_url, autocommit=True) as sql:
        sql("alter default privileges revoke execute on functions from public")
    migrate(empty_url)
    app, stores = App(empty_url), {}
    with app.cleanup:
        for part in ("producer", "worker", "operator"):
            app.store.grant(role := new_role(), part)
            stores[part] = app.new_store(changed(empty_url, user=role, password="secret"))
        app.queue(store=stores["operator"]).pause()
        root = stores["producer"].add_flow(NewJob("a", queue_name="q", children=[NewJob("b")]))
        handlers = {
            "a": lambda job: Steps().children("step", [NewJob("c", max_attempts=1)]),
            "b": Recorder(),
            "c": lambda job: 1 / divisors.pop(0),
        }
        divisors = [0, 1]
        app.worker(handlers, store=stores["worker"])
        app.queue(store=stores["operator"]).resume()
        wait_for_state(app.queue(), root, "failed")
        assert '"c", failed' in app.queue(store=stores["operator"]).explain(root.id).text
        assert app.queue(store=stores["worker"]).retry(root.id)
        wait_for_state(app.queue(), root, "completed")
