"""Cases for the django.tasks backend. test_django.py starts Django's test runner on them."""

import asyncio
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.tasks import default_task_backend, signals, task, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import TransactionTestCase, override_settings
from django.utils import timezone
from shop.models import Order

from conveyor_pg import (
    AsyncSteps,
    JobCancelled,
    JobTimeout,
    Snooze,
    Steps,
    Unrecoverable,
    get_current_job,
)
from conveyor_pg.contrib.django.backend import ConveyorBackend, get_worker, get_workers
from tests.support import wait_for

BACKEND = "conveyor_pg.contrib.django.backend.ConveyorBackend"
queue = default_task_backend.get_queue()
calls = []


@task
def echo(*args, **kwargs):
    calls.append(args)
    return args, kwargs


@task
async def count_orders():
    return await Order.objects.acount()


@task
async def hang():
    await asyncio.Event().wait()


@task
def stop_when_told():
    wait_for(lambda: get_current_job().should_stop)


@task
def fail(how="missing"):
    if how == "result":
        return object()
    raise {"missing": Order.DoesNotExist(), "final": Unrecoverable(), "snooze": Snooze("1h")}[how]


@task(takes_context=True, backend="retrying")
def succeed_second_time(context):
    stored = succeed_second_time.get_result(context.task_result.id)
    calls.append((context.attempt, stored.attempts, stored.status, len(context.task_result.errors)))
    return 1 / (context.attempt - 1)


@task
def await_approval():
    return Steps().wait_for("approval")


@task
async def await_approval_in_a_group():
    async with asyncio.TaskGroup() as group:
        waiting = group.create_task(AsyncSteps().wait_for("approval"))
    return waiting.result()


@task
async def await_approval_and_catch():
    [answer] = await asyncio.gather(AsyncSteps().wait_for("approval"), return_exceptions=True)
    return answer if isinstance(answer, str) else None


def plain():
    calls.append("plain")


renamed, alias = task(plain), echo


def run(result):
    get_worker(result.task.queue_name).drain()
    result.refresh()
    return result


class Tasks(TransactionTestCase):
    def setUp(self):
        calls.clear()
        self.heard = []
        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(self.hear)
            self.addCleanup(signal.disconnect, self.hear)

    def hear(self, sender, task_result, **kwargs):
        self.heard.append(task_result.status if sender is ConveyorBackend else sender)

    def test_a_task_runs_and_its_result_tells_all(self):
        result = echo.enqueue((1, 2), b"x", to={3: None})
        assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
        assert result == echo.get_result(result.id)
        (worker := get_worker()).drain()
        result.refresh()
        assert result.return_value == [[[1, 2], "x"], {"to": {"3": None}}]
        assert (result.worker_ids, result.errors) == ([worker.id], [])
        assert result.enqueued_at <= result.started_at == result.last_attempted_at
        assert result.started_at <= result.finished_at
        assert self.heard == ["READY", "RUNNING", "SUCCESSFUL"]

    def test_enqueue_joins_atomic(self):
        with suppress(KeyError), transaction.atomic():
            result = echo.enqueue()
            result.refresh()
            assert queue.get_jobs() == []
            raise KeyError
        self.assertRaises(TaskResultDoesNotExist, result.refresh)

    def test_a_task_that_waits_has_not_finished_and_a_signal_joins_atomic(self):
        for each in (await_approval, await_approval_in_a_group, await_approval_and_catch):
            self.heard.clear()
            assert run(result := each.enqueue()).status == "READY" and result.errors == []
            with suppress(KeyError), transaction.atomic():
                assert default_task_backend.signal(result.id, "approval", "no")
                raise KeyError
            assert async_to_sync(default_task_backend.asignal)(result.id, "approval", "yes")
            assert (run(result).return_value, result.attempts) == ("yes", 1)
            assert self.heard == ["READY", "RUNNING", "RUNNING", "SUCCESSFUL"]
        assert default_task_backend.signal("nonsense", "approval") == "missing"

    def test_higher_priority_runs_first(self):
        for priority in (0, -100, 100):
            result = echo.using(priority=priority).enqueue(priority)
        assert echo.get_result(result.id).task.priority == 100
        queue.change_priority(int(result.id), -5000)
        run(result)
        assert calls == [(100,), (0,), (-100,)]

    def test_run_after_and_queue_name(self):
        for use_tz in (True, False):
            with override_settings(USE_TZ=use_tz, TIME_ZONE="Asia/Tokyo"):
                later = echo.using(run_after=timezone.now() + timedelta(days=1), queue_name="slow")
                result = run(later.enqueue())
                assert result.status == "READY" and echo.get_result(result.id).task == later
                assert timezone.is_aware(result.enqueued_at) == use_tz
            wait = queue.store.get_job(int(result.id)).run_at - datetime.now(UTC)
            assert timedelta(hours=23) < wait <= timedelta(days=1)

    def test_a_task_is_paused_by_its_module_path(self):
        queue.pause("tests.contrib.django_task_cases.echo")
        assert run(result := echo.enqueue()).status == "READY"
        queue.resume(echo.module_path)
        assert run(result).status == "SUCCESSFUL"

    async def test_async_tasks_and_calls(self):
        await Order.objects.acreate()
        result = await count_orders.aenqueue()
        await asyncio.to_thread(get_worker().start)
        await asyncio.to_thread(queue.wait_until_finished, int(result.id), 20)
        await asyncio.to_thread(queue.store.close)
        assert (await count_orders.aget_result(result.id)).return_value == 1

    def test_a_timeout_cancels_an_async_task(self):
        result = hang.using(backend="hasty").enqueue()
        with get_worker():
            wait_for(lambda: result.refresh() or result.is_finished)
        assert result.status == "FAILED" and result.errors[0].exception_class is JobTimeout

    def test_a_sync_task_that_heeds_its_timeout_is_not_announced_as_a_success(self):
        result = run(stop_when_told.using(backend="hasty").enqueue())
        assert result.status == "FAILED" and self.heard == ["READY", "RUNNING"]

    def test_a_failure_is_final_by_default(self):
        with self.assertLogs("django.tasks", "ERROR") as logs:
            result = run(fail.enqueue())
        [error] = result.errors
        assert (result.status, result.attempts) == ("FAILED", 1)
        assert error.exception_class_path == "shop.models.Order.DoesNotExist"
        assert "in fail" in error.traceback and logs.records[0].exc_info[0] is Order.DoesNotExist
        assert self.heard == ["READY", "RUNNING", "FAILED"]

    def test_a_return_value_must_be_json(self):
        assert run(fail.enqueue("result")).errors[0].exception_class is TypeError

    def test_retries(self):
        result = run(succeed_second_time.enqueue())
        assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)
        queue.promote(int(result.id))
        assert run(result).return_value == 1 and result.backend == "retrying"
        assert calls == [(1, 1, "RUNNING", 0), (2, 2, "RUNNING", 1)]
        assert [error.exception_class for error in result.errors] == [ZeroDivisionError]
        assert result.started_at < result.last_attempted_at and len(set(result.worker_ids)) == 2
        assert self.heard == ["READY", "RUNNING", "RUNNING", "SUCCESSFUL"]

    def test_unrecoverable_and_snooze(self):
        assert run(fail.using(backend="retrying").enqueue("final")).status == "FAILED"
        result = run(fail.enqueue("snooze"))
        assert (result.status, result.attempts, result.errors) == ("READY", 0, [])
        assert self.heard == ["READY", "RUNNING", "FAILED", "READY", "RUNNING"]

    def test_a_cancelled_task_has_failed(self):
        queue.cancel(int((result := echo.enqueue()).id))
        assert run(result).status == "FAILED" and result.errors[0].exception_class is JobCancelled

    def test_a_receiver_that_raises_does_not_fail_the_task(self):
        def receiver(**kwargs):
            raise KeyError

        signals.task_finished.connect(receiver)
        self.addCleanup(signals.task_finished.disconnect, receiver)
        with self.assertLogs("django.dispatch"):
            assert run(echo.enqueue()).status == "SUCCESSFUL"

    def test_a_job_with_only_a_name_runs_the_task(self):
        assert run(echo.get_result(str(queue.add(echo.module_path).id))).return_value == [[], {}]

    def test_only_tasks_run(self):
        names = [f"{__name__}.{name}" for name in ("plain", "alias", "absent")]
        jobs = [queue.add(name) for name in (*names, "this.s", "tests.__main__.x", "job")]
        jobs.append(queue.add(echo.module_path, {"to": "ada"}))
        get_worker().drain()
        for job in jobs:
            assert queue.get_job(job.id).errors[0].type == "InvalidTask"
            self.assertRaises(TaskResultDoesNotExist, echo.get_result, str(job.id))
        assert calls == [] and "this" not in sys.modules

    def test_what_no_worker_could_run_is_refused(self):
        self.assertRaisesMessage(InvalidTask, "is not a task", renamed.enqueue)
        self.assertRaises(TypeError, echo.enqueue, object())
        with override_settings(TASKS={"default": {"BACKEND": BACKEND}}):
            self.assertRaisesMessage(InvalidTask, "['packages']", echo.enqueue)
        assert queue.get_jobs() == []

    def test_results_that_do_not_exist(self):
        for result_id in ("", "x", "-1", "²", "9" * 30, "123456"):
            self.assertRaises(TaskResultDoesNotExist, echo.get_result, result_id)
        self.assertRaises(TaskResultMismatch, fail.get_result, echo.enqueue().id)

    def test_bad_options_fail_the_system_check(self):
        bad = {"database": "lite"}, {"database": "x"}, {"max_atempts": 1}, {"worker": {"lanes": 1}}
        for options in bad:
            with override_settings(TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": options}}):
                assert [error.id for error in task_backends["default"].check()] == [
                    "conveyor_pg.E001"
                ]

    def test_there_is_one_worker_for_each_queue(self):
        assert [worker.queue_name for worker in get_workers().workers] == ["default", "slow"]
        self.assertRaises(ImproperlyConfigured, get_worker, "typo")
        with override_settings(TASKS={"default": {"BACKEND": BACKEND, "QUEUES": []}}):
            self.assertRaisesMessage(ImproperlyConfigured, "is empty", get_workers)
