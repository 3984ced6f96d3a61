"""The Django integration. Django runs only in subprocesses, so its global state stays there."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import django
import pytest
from psycopg.conninfo import conninfo_to_dict

from conveyor_pg import migrate
from tests.conftest import Sql
from tests.support import ROOT, changed, environment, kill, run, wait_for

SHOP = ROOT / "examples/django_shop"
MANAGE = [sys.executable, str(SHOP / "manage.py")]
EXAMPLE, EXTENDED = "config.settings", "tests.contrib.django_settings"
HAS_TASKS = django.VERSION >= (6,)
needs_tasks = pytest.mark.skipif(not HAS_TASKS, reason="django.tasks needs Django 6")


def variables(url, settings=EXAMPLE, **options):
    return {
        "SHOP_DATABASE_URL": url,
        "DJANGO_SETTINGS_MODULE": settings,
        "MORE_OPTIONS": json.dumps(options),
        "PYTHONPATH": str(ROOT),
        "CONVEYOR_DATABASE_URL": changed(url, dbname="not_djangos_database"),
    }


def manage(url, *arguments, settings=EXAMPLE, code=0, **options):
    done = run([*MANAGE, *arguments], cwd=SHOP, **variables(url, settings, **options))
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def django_tests(url, sql):
    """Runs `manage.py test`, which must leave the real database empty and drop its own."""
    ours = f"test_{conninfo_to_dict(url)['dbname']}%"

    def left_behind():
        return sql("select datname from pg_database where datname like %s", ours)

    def django_tests(*arguments, **options):
        output = manage(url, "test", "--noinput", *arguments, **options)
        assert re.search(r"^Ran [1-9]", output, re.M) and "Exception ignored" not in output, output
        assert sql("select id from conveyor.jobs") == [] and left_behind() == []

    yield django_tests
    for (name,) in left_behind():
        sql(f"drop database {name} with (force)")


@contextmanager
def working(url, *arguments):
    process = subprocess.Popen(
        [*MANAGE, "conveyor", "worker", *arguments], env=environment(**variables(url))
    )
    try:
        yield
        process.terminate()
        assert process.wait(60) == 0
    finally:
        kill(process)


@pytest.mark.slow
def test_the_examples_tests_pass_in_parallel(django_tests):
    django_tests("--parallel", "2")


@pytest.mark.slow
def test_connections_stores_and_handlers(django_tests):
    django_tests("tests.contrib.django_cases", settings=EXTENDED)


@pytest.mark.slow
def test_djangos_pool_and_server_side_binding(django_tests):
    cases = "-k", "test_jobs_", "-k", "test_a_transaction_left_open", "-k", "InATestsTransaction"
    django_tests(
        "tests.contrib.django_cases", *cases, settings=EXTENDED, pool=True, server_side_binding=True
    )


@pytest.mark.slow
def test_tests_without_a_test_database_cannot_reach_the_real_one(django_tests):
    django_tests("tests.contrib.django_no_database", settings=EXTENDED)


@needs_tasks
@pytest.mark.slow
def test_the_tasks_backend(django_tests):
    django_tests("tests.contrib.django_task_cases", settings=EXTENDED)


@pytest.mark.slow
def test_a_store_cannot_be_used_while_apps_load(url):
    script = "from conveyor_pg.contrib.django import get_store; get_store().get_jobs()"
    done = run([sys.executable, "-c", script], cwd=SHOP, **variables(url))
    assert "until Django has loaded its apps" in done.stderr


@pytest.mark.slow
def test_outside_tests_the_real_database_is_used_and_a_flush_keeps_its_jobs(url, sql):
    script = """if True:
        import django.test
        from django.core import mail, management
        from shop import jobs
        mail.outbox = []  # as the locmem backend does
        management.call_command("migrate")
        jobs.orders.add("ship")
        management.call_command("flush", interactive=False)"""
    manage(url, "shell", "-c", script)
    assert sql("select name from conveyor.jobs") == [("ship",)]


@pytest.mark.slow
def test_the_example_from_migrate_to_shipping(empty_url):
    manage(empty_url, "migrate")
    place = (
        "from django.test import Client;"
        "Client(SERVER_NAME='localhost').post('/orders/', {'email': 'ada@example.com'})"
    )
    manage(empty_url, "shell", "-c", place)
    with Sql.connect(empty_url, autocommit=True) as sql:
        with working(empty_url, "shop.jobs:worker", "--processes", "2"):
            wait_for(lambda: sql.value("select is_shipped from shop_order"))
            wait_for(lambda: sql.value("select count(*) from conveyor.workers") == 2)
        if HAS_TASKS:
            with working(empty_url, "--processes", "2"):
                wait_for(lambda: sql.value("select has_receipt from shop_order"))


@pytest.mark.slow
def test_migrate_upgrades_the_last_releases_tables(empty_url, sql):
    migrate(empty_url, revision="0001")
    manage(empty_url, "migrate")
    with Sql.connect(empty_url) as upgraded:
        version = "table conveyor.conveyor_pg_version"
        assert upgraded(version) == sql(version)


@pytest.mark.slow
def test_migrate_makes_the_tables_as_the_assumed_role(new_role, empty_url):
    owner, database = new_role(), conninfo_to_dict(empty_url)["dbname"]
    with Sql.connect(empty_url, autocommit=True) as sql:
        sql(f"alter database {database} owner to {owner}")
        manage(empty_url, "migrate", settings=EXTENDED, assume_role=owner)
        owners = sql("select distinct tableowner from pg_tables where schemaname = 'conveyor'")
    assert owners == [(owner,)]


@pytest.mark.slow
def test_commands_use_djangos_database_and_keep_their_exit_codes(url, sql):
    manage(url, "conveyor", "pause", "orders", "--job-name", "ship")
    assert sql("select queue_name, job_name from paused_job_names") == [("orders", "ship")]
    manage(url, "conveyor", "explain", "404", code=6)
    refusal = manage(url, "conveyor", "--database", "lite", "status", settings=EXTENDED, code=1)
    assert refusal.startswith("CommandError: conveyor-pg needs PostgreSQL")


@pytest.mark.skipif(HAS_TASKS, reason="this Django has django.tasks")
@pytest.mark.slow
def test_without_django_tasks_a_worker_must_be_named(url):
    assert "needs Django 6" in manage(url, "conveyor", "worker", code=2)


def test_the_manuals_code_is_the_examples():
    sources = {line.strip() for path in SHOP.rglob("*.py") for line in path.read_text().split("\n")}
    page = (ROOT / "docs/guides/django.md").read_text("utf-8")
    blocks = re.findall(r"^```py\n# \S+\.py\n(.*?)^```", page, re.M | re.S)
    assert blocks and {line.strip() for line in "".join(blocks).split("\n")} <= sources
