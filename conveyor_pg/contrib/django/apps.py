"""Keeps our tables in step with `migrate`, and with the flush after a TransactionTestCase."""

from importlib.util import find_spec
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db import connections, router
from django.db.models.signals import post_migrate, pre_migrate

from conveyor_pg import Queue, migrate
from conveyor_pg._checks import ALL
from conveyor_pg.contrib.django._internals import is_testing
from conveyor_pg.contrib.django._stores import get_store, get_url
from conveyor_pg.values.job import FINISHED
from conveyor_pg.values.target import Target


class ConveyorConfig(AppConfig):
    name = "conveyor_pg.contrib.django"
    label = "conveyor_pg"
    verbose_name = "conveyor-pg"

    def ready(self) -> None:
        # Our tables come before Django's, so that a data migration can add jobs.
        pre_migrate.connect(_migrate, sender=self)
        post_migrate.connect(_flush, sender=self)
        checks.register(_check_driver, checks.Tags.compatibility)


def _check_driver(**kwargs: Any) -> list[Any]:
    """We depend on psycopg 3, and Django prefers that to psycopg2 without a word."""
    if not find_spec("psycopg2") or all(each.vendor != "postgresql" for each in connections.all()):
        return []
    return [
        checks.Warning(
            "psycopg2 is installed, but Django now uses psycopg 3, which conveyor-pg depends on.",
            hint="Port any code that imports psycopg2, catches its errors, or passes a tuple to a "
            "raw `IN %s`. Then uninstall psycopg2, or add this id to SILENCED_SYSTEM_CHECKS.",
            id="conveyor_pg.W001",
        )
    ]


def _has_tables(alias: str) -> bool:
    is_postgresql = connections[alias].vendor == "postgresql"
    return bool(is_postgresql and router.allow_migrate(alias, ConveyorConfig.label))


def _migrate(using: str, **kwargs: Any) -> None:
    if _has_tables(using):
        migrate(get_url(using))


def _flush(using: str, plan: object = None, **kwargs: Any) -> None:
    """One test's jobs and pauses must not reach the next. Unlike a migration, a flush has no plan."""
    if plan is not None or not is_testing() or not _has_tables(using):
        return
    store = get_store(using)
    while pauses := store.get_pauses():
        for pause in pauses:
            store.resume_job_name(*Target.of(pause).stored, group=pause.group, force=True)
    for schedule in store.get_schedules():
        Queue(schedule.queue_name, store=store).remove_schedule(schedule.key)
    for limit in store.get_limits():
        Queue(limit.queue_name, store=store).clear_limit(limit.job_name)
    for of_group in store.get_group_limits():
        Queue(of_group.queue_name, store=store).clear_group_limit(of_group.group)
    for breaker in store.get_breakers():
        Queue(breaker.queue_name, store=store).clear_breaker(breaker.job_name)
    store.cancel_jobs(ALL)
    store.remove_jobs(ALL, state=FINISHED)  # `clean` would keep a job with an open dedup_window.
