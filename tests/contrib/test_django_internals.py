"""The undocumented parts of Django that contrib/django/_internals.py relies on are still there."""

import sys

import pytest

from tests.support import run

CHECK = """
import django
from django.conf import settings

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "a"}})
django.setup()

from django.db import connection
from django.test.utils import setup_test_environment, teardown_test_environment
from conveyor_pg.contrib.django import _internals

for name in (
    "close_if_unusable_or_obsolete", "force_debug_cursor", "get_connection_params",
    "health_check_done", "in_atomic_block", "is_usable", "queries_log",
):
    assert hasattr(connection, name), f"a connection no longer has {name}"

assert not _internals.is_testing(), "_TestState is set outside tests"
setup_test_environment()
assert _internals.is_testing(), "setup_test_environment() no longer sets _TestState.saved_data"
teardown_test_environment()
assert not _internals.is_testing(), "teardown_test_environment() no longer clears _TestState"

if django.VERSION >= (6,):
    from django.tasks import TaskResult, TaskResultStatus

    result = object.__new__(TaskResult)
    object.__setattr__(result, "status", TaskResultStatus.SUCCESSFUL)
    _internals.set_return_value(result, 7)
    assert result.return_value == 7, "a TaskResult no longer keeps its value in _return_value"
    assert _internals.normalize_task_json((1,)) == [1], "normalize_json has changed"
"""


@pytest.mark.slow
def test_the_private_parts_of_django_that_we_use_have_not_moved():
    done = run([sys.executable, "-c", CHECK])
    assert done.returncode == 0, f"update contrib/django/_internals.py:\n{done.stderr}"
