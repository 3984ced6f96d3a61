"""The real release 0.1 works before, during and after the upgrade to today's schema."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from conveyor_pg import Queue, Store, Worker, migrate
from tests.conftest import Sql
from tests.releases.rolling import Fleet, migrate_with, open_reader
from tests.support import dump, run

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(release_tree, empty_url):
    migrate_with(release_tree, empty_url)
    with Fleet(release_tree, empty_url) as fleet:
        yield fleet


def test_the_last_release_runs_through_the_upgrade_and_beside_new_workers(fleet, empty_url, caplog):
    with ThreadPoolExecutor() as threads, open_reader(empty_url) as reader:
        migration = threads.submit(migrate, empty_url)
        named = f"waiting for process {reader.info.backend_pid} "
        fleet.until(lambda: named in caplog.text, "the migration did not name the reader")
        fleet.wait_for("adds", 20)
        fleet.wait_for("jobs", 20)
        assert not migration.done()
    migration.result()

    fleet.reset()
    fleet.wait_for("tours", 2)  # so that one is whole
    new_worker = fleet.start_new_worker()
    fleet.wait_for("tours", 2)
    fleet.wait_for("jobs", 1, new_worker)
    fleet.wait_for("jobs", 1)
    new_worker.stop()
    fleet.check_slots()
    fleet.producer.stop()
    fleet.worker.stop()
    assert fleet.unsent_statements() == set()


def test_the_last_release_runs_after_each_step_and_its_migrate_changes_nothing(
    fleet, release_tree, empty_url, url, before_each_step
):
    def check(step):
        if "index" not in step or step.endswith("jobs_due_by_name"):  # One index stands for all.
            migrate_with(release_tree, empty_url)
            fleet.wait_for("tours", 1)

    before_each_step(check)
    migrate(empty_url)
    migrate_with(release_tree, empty_url)
    fleet.wait_for("tours", 1)
    assert dump(empty_url, "--schema-only", "--no-acl") == dump(url, "--schema-only", "--no-acl")


DRAIN = """
from conveyor_pg import Queue, Store, Worker

store = Store()
queue = Queue("q", store=store)
handlers = handle = lambda job: print(job.data)
{}
Worker("q", handlers, store=store, concurrency=1).drain()
"""
WAYS_TO_CLAIM = {
    "plain": "",
    "by name": "handlers = {'a': handle}",
    "beside a pause": "queue.pause('other')",
    "under a queue's limit": "queue.set_limit(concurrency=1)",
    "under a name's limit": "queue.set_limit('a', concurrency=1)",
    "on a ramp": "queue.pause('a'); queue.resume('a', ramp=1)",
    "as canaries": "queue.pause('a'); queue.canary(6, 'a')",
}


@pytest.mark.parametrize("way", WAYS_TO_CLAIM)
def test_the_last_release_leaves_a_job_with_newer_options_to_a_new_worker(
    release_tree, url, sql, way
):
    sql("""insert into conveyor.jobs (queue_name, name, data, min_revision, expires_at)
           select 'q', 'a', to_jsonb(n), case when n in (1, 3) then 2 end,
                  case n when 5 then now() + '1 day' end
           from generate_series(1, 6) n""")
    done = run([sys.executable, "-c", DRAIN.format(WAYS_TO_CLAIM[way])], url, cwd=release_tree)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["2", "4", "6"]
    ran = []
    with Store(url) as store:
        Worker("q", lambda job: ran.append(job.data), store=store, concurrency=1).drain()
    assert ran == [1, 3, 5]


DEBOUNCE = """
import time
from conveyor_pg import Queue, Store, Worker

store = Store()
queue = Queue("q", store=store, dedup_key="k", dedup_replace=True, backoff=0)

def handle(job):
    if job.data == "old":
        queue.add("b", "new")
        time.sleep(0.3)
    print(job.data)
    assert job.data == "new"

queue.add("a", "old")
Worker("q", handle, store=store, concurrency=2, poll_interval=0.05).drain()
"""


def test_the_last_release_keeps_its_queue_wide_keys_and_runs_their_jobs_in_turn(release_tree, url):
    done = run([sys.executable, "-c", DEBOUNCE], url, cwd=release_tree)
    assert done.stdout.split() == ["old", "new"], done.stderr


READ_AND_RETRY = """
from conveyor_pg import Queue, Store

queue = Queue("q", store=Store())
job = queue.get_job(1)
print(job.logs, [(error.type, error.attempt) for error in job.errors], queue.retry(1))
"""


def test_the_last_release_reads_attempts_and_leaves_a_completed_job_alone(release_tree, url, sql):
    def handle(job):
        job.log(f"try {job.attempt}")
        assert job.attempt == 2

    sql("insert into conveyor.jobs (queue_name, name, backoff) values ('q', 'a', '0')")
    with Store(url) as store, Worker("q", handle, store=store):
        Queue("q", store=store).wait_until_finished(1, 20)
    done = run([sys.executable, "-c", READ_AND_RETRY], url, cwd=release_tree)
    assert done.stdout.strip() == "['try 1', 'try 2'] [('AssertionError', 1)] False", done.stderr


def rewrite(url, routine, *replacements):
    with Sql.connect(url) as sql:
        source = sql.value("select pg_get_functiondef(%s::regproc)", routine)
        for old, new in replacements:
            assert old in source
            source = source.replace(old, new)
        sql(source)  # It replaces the body in place. Dropping it would fail the calls under way.


def test_the_check_notices_a_new_key_in_a_claim(fleet, empty_url):
    rewrite(empty_url, "conveyor.claim_jobs", ('{"meta":', '{"new":1,"meta":'))
    with pytest.raises(AssertionError, match="no attribute 'new'"):
        fleet.wait_for("tours", 2)


def test_the_check_notices_a_slot_that_stays_taken(fleet, empty_url):
    with Sql.connect(empty_url) as sql:
        sql("insert into conveyor.jobs (queue_name, name) values ('steady', 'report')")
    with pytest.raises(AssertionError, match="a slot has leaked"):
        fleet.check_slots(patience=2)


def test_the_check_notices_a_new_column_in_job_fields(fleet, empty_url):
    with Sql.connect(empty_url) as sql:
        sql("""alter function conveyor.job_fields rename to old_fields;
               create view conveyor.wider as select f.*, 1 from conveyor.jobs j, conveyor.old_fields(j) f;
               create function conveyor.job_fields(j conveyor.jobs, is_brief boolean default false)
               returns setof conveyor.wider language sql
               as 'select *, 1 from conveyor.old_fields(j, is_brief)'""")
    with pytest.raises(AssertionError, match="job_from_row"):
        fleet.wait_for("tours", 2)
