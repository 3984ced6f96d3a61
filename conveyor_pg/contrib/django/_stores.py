"""Stores on the databases in DATABASES. They follow the test runner to its databases and back."""

import re
from functools import partial
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.signals import connection_created
from psycopg import pq
from psycopg.conninfo import make_conninfo

from conveyor_pg import InvalidValue, Store
from conveyor_pg.contrib.django import _internals
from conveyor_pg.contrib.django._orm import ORMMiddleware

_stores: dict[str, Store] = {}


def get_store(alias: str = DEFAULT_DB_ALIAS) -> Store:
    """The one store on a database in DATABASES, with `ORMMiddleware`.

    It connects on first use, so a module may say `orders = Queue("orders", store=get_store())`.
    """
    if alias not in _stores:
        _get_connection(alias)
        _stores.setdefault(alias, Store(partial(get_url, alias), middleware=[ORMMiddleware()]))
    return _stores[alias]


def get_url(alias: str = DEFAULT_DB_ALIAS) -> str:
    """Where Django would connect now, with the password: `AsyncStore(get_url)`.

    Pass the function, not its result. It refuses while that could be the real database of a test.
    """
    connection = _get_connection(alias)
    if not apps.ready:
        raise InvalidValue(
            "the job queue cannot be used until Django has loaded its apps, because a test run "
            "would reach the real database: move this call out of import time and ready()"
        )
    if _internals.is_testing() and not _is_test_database(connection.settings_dict):
        raise InvalidValue(
            f"tests are running, but {connection.settings_dict['NAME']!r} is not a test database: "
            f"use the job queue inside a test whose `databases` has {alias!r}, such as a TestCase"
        )
    keywords = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    params = {
        k: v for k, v in _internals.get_connection_params(connection).items() if k in keywords
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        # Otherwise our tables would belong to the login role, out of reach of Django's connection.
        escaped = re.sub(r"[\\\s]", r"\\\g<0>", role)
        params["options"] = f"{params.get('options', '')} -c role={escaped}".lstrip()
    return make_conninfo(**params)


def _get_connection(alias: str) -> Any:
    connection = connections[alias]
    if connection.vendor != "postgresql":
        raise ImproperlyConfigured(
            f"conveyor-pg needs PostgreSQL, but DATABASES[{alias!r}] has the engine "
            f"{connection.settings_dict['ENGINE']!r}: name another alias, or change the engine"
        )
    return connection


def _is_test_database(database: dict[str, Any]) -> bool:
    mirror, name = database["TEST"]["MIRROR"], database["NAME"] or ""
    test_name = (connections[mirror].settings_dict if mirror else database)["TEST"]["NAME"]
    if not test_name:
        return _internals.has_default_test_name(name)
    return bool(re.fullmatch(rf"{re.escape(test_name)}(_\d+)?", name))  # --parallel adds a number.


def _close_stores(connection: Any, **kwargs: Any) -> None:
    """PostgreSQL cannot clone or drop a test database while our stores are connected to it."""
    if _internals.manages_databases(connection) and _internals.is_testing():
        for store in list(_stores.values()):
            store.close()


connection_created.connect(_close_stores)
