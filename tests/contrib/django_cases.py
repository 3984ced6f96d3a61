"""Cases for Django's own test runner, which test_django.py starts."""

import asyncio
import gc
import io
import json
import os
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import psycopg
from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured, SynchronousOnlyOperation
from django.core.management import call_command
from django.db import IntegrityError, connection, connections, transaction
from django.test import TestCase, TransactionTestCase, override_settings
from shop.models import Order

import conveyor_pg
from conveyor_pg import AsyncStore, AsyncWorker, NewJob, Queue, Steps, Store, Worker
from conveyor_pg.contrib.django import ORMMiddleware, get_store, get_url
from conveyor_pg.testing import run_due_jobs
from tests.support import wait_for

store = get_store()
queue = Queue("q", store=store, max_attempts=1)


@contextmanager
def database_settings(**changes):
    """override_settings() does not reach DATABASES."""
    before = dict(current := connections.settings["default"])
    current.update(changes)
    try:
        yield
    finally:
        current.update(before)


def sql(query, *params):
    with psycopg.connect(get_url(), autocommit=True) as other:
        return other.execute(query, params).fetchall()


def is_open(pid):
    return bool(sql("select 1 from pg_stat_activity where pid = %s", pid))


def terminate(pid):
    assert sql("select pg_terminate_backend(%s, 20000)", pid) == [(True,)]


def get_pid(job=None):
    with connection.cursor() as cursor:
        return cursor.execute("select pg_backend_pid()").fetchone()[0]


async def get_pid_async(job=None):
    return await sync_to_async(get_pid)()


def run_one(name="job"):
    return queue.wait_until_finished(queue.add(name).id, 20)


class Borrowing(TransactionTestCase):
    databases = frozenset({"default", "lite"})

    def add_each_way(self, lent):
        queue.add("one", {"text": "100% 'é' %s %(x)s \\"}, connection=lent)
        queue.add("keyed", dedup_key="k", connection=lent)
        queue.add_bulk([NewJob("bulk", 1), NewJob("bulk", 2)], connection=lent)
        store.add_flow(NewJob("root", queue_name="q", children=[NewJob("leaf")]), connection=lent)

    def test_jobs_commit_with_atomic(self):
        with transaction.atomic():
            self.add_each_way(connection)
            seen = queue.get_jobs(connection=connections["default"])
            assert len(seen) == 6 and queue.get_jobs() == []
            assert queue.get_job(seen[-1].id, connection=connection) == seen[-1]
        assert queue.get_jobs() == seen
        assert seen[-1].data == {"text": "100% 'é' %s %(x)s \\"}

    def test_a_task_commits_with_atomic_and_uses_the_orm(self):
        @queue.task
        def email_of(order_id: int) -> str:
            return Order.objects.get(pk=order_id).email

        with transaction.atomic():
            job = email_of.using(connection=connection).add(Order.objects.create(email="a@b.c").pk)
            assert queue.get_jobs() == []
        with Worker("q", email_of, store=store):
            assert email_of.wait_until_finished(job, 20) == "a@b.c"

    def test_a_step_and_a_signal_commit_with_atomic(self):
        def handle(job):
            with transaction.atomic():
                pk = Steps().run("order", lambda: Order.objects.create().pk, connection=connection)
                assert job.attempt > 1
            return [pk, Steps().wait_for("paid")]

        job, worker = queue.add("a", max_attempts=2, backoff=0), Worker("q", handle, store=store)
        for _ in range(2):
            worker.drain()
        with suppress(KeyError), transaction.atomic():
            assert queue.signal(job.id, "paid", 1, connection=connection)
            raise KeyError
        with transaction.atomic():
            assert queue.signal(job.id, "paid", 2, connection=connection)
        assert run_due_jobs(worker)[0].result == [Order.objects.get().pk, 2]

    def test_jobs_roll_back_with_a_savepoint(self):
        with transaction.atomic():
            queue.add("kept", connection=connection)
            with suppress(KeyError), transaction.atomic():
                self.add_each_way(connections["default"])
                raise KeyError
        assert [job.name for job in queue.get_jobs()] == ["kept"]

    def test_times_have_a_zone_whatever_the_settings(self):
        repeated_hour = datetime(2099, 11, 1, 7, 30, tzinfo=UTC)  # the second 01:30 in Chicago
        job = queue.add("job", run_at=repeated_hour)
        for use_tz in (True, False):
            with override_settings(USE_TZ=use_tz, TIME_ZONE="America/Chicago"):
                run_at = queue.get_job(job.id, connection=connection).run_at
            assert run_at.tzinfo and run_at.astimezone(UTC) == repeated_hour

    def test_database_errors_are_ours(self):
        with self.assertRaises(conveyor_pg.SchemaError):
            Queue("q", store=Store(get_url, schema="absent")).add("job", connection=connection)
        terminate(get_pid())
        with self.assertRaises(conveyor_pg.DatabaseUnavailable):
            queue.add("job", connection=connection)
        connection.close()

    def test_misuse_is_reported_as_django_reports_it(self):
        async def add():
            queue.add("job", connection=connection)

        with self.assertRaises(SynchronousOnlyOperation):
            asyncio.run(add())
        with transaction.atomic():
            with suppress(IntegrityError):
                Order.objects.create(email=None)
            with self.assertRaises(transaction.TransactionManagementError):
                queue.add("job", connection=connection)

    def test_another_engine_is_refused(self):
        with self.assertRaisesMessage(conveyor_pg.InvalidType, "sqlite"):
            queue.add("job", connection=connections["lite"])
        with self.assertRaisesMessage(ImproperlyConfigured, "DATABASES['lite'] has the engine"):
            get_store("lite")


class Stores(TransactionTestCase):
    def test_there_is_one_for_an_alias(self):
        assert get_store() is get_store("default") is get_store(alias="default")

    def test_the_url_has_libpqs_options_and_not_djangos(self):
        kept = {"sslmode": "prefer", "passfile": "/a b", "service": "s", "password": "p' @"}
        dropped = {"pool": True, "server_side_binding": True, "isolation_level": 1}
        roles = {"options": "-c jit=off", "assume_role": "the owner"}
        with database_settings(OPTIONS=kept | dropped | roles, PASSWORD=""):
            params = psycopg.conninfo.conninfo_to_dict(get_url())
        assert params == kept | {
            "dbname": connection.settings_dict["NAME"],
            "client_encoding": "UTF8",
            "options": r"-c jit=off -c role=the\ owner",
        }

    def test_call_command_captures_output(self):
        job = queue.add("job")
        call_command("conveyor", "status", "--json", stdout=(output := io.StringIO()))
        assert job.name in str(json.loads(output.getvalue()))

    def test_a_flush_removes_jobs_in_every_state_and_what_would_hold_others(self):
        def handler(job):
            assert job.name == "good"

        queue.add_bulk([NewJob("good"), NewJob("bad"), NewJob("bad", max_attempts=2, backoff="1h")])
        leaves = [NewJob("good", queue_name="q"), NewJob("later", queue_name="z")]
        store.add_flow(NewJob("root", queue_name="a", children=leaves))
        queue.add("good", dedup_key="throttled", dedup_window="1h")
        Worker("q", handler, store=store).drain()
        call_command("migrate", verbosity=0)
        assert len(store.get_jobs()) == 7
        store.pause_all(hold="left over")
        queue.set_limit(rate="1/h")
        queue.set_breaker("bad")
        queue.every("1h", "good")
        call_command("flush", interactive=False)
        assert store.get_jobs() == store.get_pauses() == store.get_schedules() == []
        assert queue.get_limits() == queue.get_breakers() == []
        assert not queue.add("good", dedup_key="throttled").is_duplicate


class Handlers(TransactionTestCase):
    def setUp(self):
        gc.disable()  # or it might hide a leak
        self.addCleanup(gc.enable)

    def test_a_connection_is_kept_for_conn_max_age_and_closed_with_the_worker(self):
        with Worker("q", get_pid, store=store):
            pid = run_one()
            assert run_one() == pid
        wait_for(lambda: not is_open(pid))

    def test_without_conn_max_age_it_is_closed_after_each_job(self):
        with (
            database_settings(CONN_MAX_AGE=0),
            Worker("q", get_pid, store=store),
        ):
            pid = run_one()
            wait_for(lambda: not is_open(pid))

    def test_a_connection_that_died_while_idle_is_replaced(self):
        with Worker("q", get_pid, store=store):
            terminate(pid := run_one())
            assert run_one() != pid

    def test_a_transaction_left_open_does_not_reach_the_next_job(self):
        def leave_open(job):
            transaction.atomic().__enter__()
            Order.objects.create()

        with Worker("q", {"bad": leave_open, "job": lambda _: Order.objects.count()}, store=store):
            run_one("bad")
            assert run_one() == 0

    @override_settings(DEBUG=True)
    def test_the_query_log_does_not_grow(self):
        with Worker("q", lambda _: get_pid() and len(connection.queries), store=store):
            assert [run_one() for _ in range(3)] == [1, 1, 1]

    def test_a_fork_leaves_the_parents_connections_open(self):
        with Worker("q", get_pid, store=store):
            pid = run_one()
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
            assert run_one() == pid

    def test_async_handlers_have_connections_of_their_own_that_close_after_them(self):
        finish = threading.Event()

        async def slow(job):
            job.update_progress(pid := await get_pid_async())
            await asyncio.to_thread(finish.wait, 20)
            return pid == await get_pid_async()

        with Worker("q", {"slow": slow, "job": get_pid_async}, store=store, concurrency=2):
            job = queue.add("slow")
            held = wait_for(lambda: queue.get_job(job.id).progress)
            pid = run_one()
            wait_for(lambda: not is_open(pid))
            finish.set()
            assert pid != held and queue.wait_until_finished(job.id, 20)
            wait_for(lambda: not is_open(held))

    def test_a_cancelled_async_handler_leaks_nothing(self):
        async def hang(job):
            job.update_progress(await get_pid_async())
            await asyncio.Event().wait()

        with Worker("q", hang, store=store) as worker:
            job = queue.add("job")
            pid = wait_for(lambda: queue.get_job(job.id).progress)
            worker.close(0)
        wait_for(lambda: not is_open(pid))

    async def test_async_handlers_on_one_thread_do_not_close_each_others_connection(self):
        # An async test runs under async_to_sync(), which sends every ORM call to the main thread.
        started, finish = asyncio.Event(), asyncio.Event()

        async def slow(job):
            pid = await get_pid_async()
            started.set()
            await finish.wait()
            return pid == await get_pid_async()

        await sync_to_async(connections.close_all)()
        handlers = {"slow": slow, "job": get_pid_async}
        with database_settings(CONN_MAX_AGE=0):
            async with (
                AsyncStore(get_url, middleware=[ORMMiddleware()]) as own,
                AsyncWorker("q", handlers, store=own, concurrency=2),
            ):
                job = queue.add("slow")
                await started.wait()
                pid = await asyncio.to_thread(run_one)
                finish.set()
                assert await asyncio.to_thread(queue.wait_until_finished, job.id, 20)
        wait_for(lambda: not is_open(pid))


class InATestsTransaction(TestCase):
    def tearDown(self):
        queue.clean("completed")

    def test_a_drained_handler_shares_it(self):
        Order.objects.create()
        queue.add_bulk([NewJob("job"), NewJob("job")])
        with self.assertNumQueries(2):
            jobs = run_due_jobs(Worker("q", lambda _: Order.objects.count(), store=store))
        assert [job.result for job in jobs] == [1, 1] and Order.objects.count() == 1

    async def test_an_async_one_does_too(self):
        async def count(job):
            return await Order.objects.acount()

        await Order.objects.acreate()
        queue.add("job")
        async with AsyncStore(get_url, middleware=[ORMMiddleware()]) as own:
            [job] = await run_due_jobs(AsyncWorker("q", count, store=own))
        assert job.result == 1 and await Order.objects.acount() == 1
