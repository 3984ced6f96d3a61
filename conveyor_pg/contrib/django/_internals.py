"""Every use of a part of Django that its manual does not promise to keep.

None of these has a public equivalent. pyproject.toml allows only the versions of Django that are
known to have them, and a test names any that has moved.
"""

import sys
from typing import Any

from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.base.creation import TEST_DATABASE_PREFIX


def is_testing() -> bool:
    """Django has no public flag, and `mail.outbox` also exists wherever locmem email is in use.

    setup_test_environment() sets `_TestState`, but pytest-django imports the tests before that.
    """
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data") or "pytest_django.plugin" in sys.modules


def has_default_test_name(database_name: str) -> bool:
    return database_name.startswith(TEST_DATABASE_PREFIX)


def manages_databases(connection: Any) -> bool:
    """Django opens such a connection just before it creates, clones or drops a test database."""
    return bool(connection.alias == NO_DB_ALIAS)


def get_connection_params(connection: Any) -> dict[str, Any]:
    return dict(connection.get_connection_params())


def is_in_transaction(connection: Any) -> bool:
    return bool(connection.in_atomic_block)


def clear_query_log(connection: Any) -> None:
    """Unlike `reset_queries`, it spares a log that assertNumQueries() is counting."""
    if not connection.force_debug_cursor:
        connection.queries_log.clear()


def close_if_obsolete(connection: Any) -> None:
    """`close_old_connections` for one connection, so that others' transactions stay open."""
    connection.close_if_unusable_or_obsolete()


def close_if_broken(connection: Any) -> None:
    if connection.connection is None:
        return
    if connection.is_usable():
        connection.health_check_done = True  # CONN_HEALTH_CHECKS need not ask the server again.
    else:
        connection.close()


def normalize_task_json(value: object) -> Any:
    from django.utils.json import normalize_json  # It is new in Django 6, as tasks are.

    return normalize_json(value)


def set_return_value(task_result: Any, value: object) -> None:
    object.__setattr__(task_result, "_return_value", value)
