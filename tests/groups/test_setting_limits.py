"""Setting the limits of groups, from Python, SQL and the command line."""

import json

import psycopg
import pytest

from conveyor_pg import GroupLimit, InvalidValue
from tests.conftest import Sql
from tests.support import changed

HISTORY = "select group_name, detail from conveyor.pause_history where action = 'limit' order by id"


def test_a_setting_that_is_left_out_stays_and_each_change_is_recorded(queue, sql):
    usual = queue.set_group_limit(concurrency=3, rate="10 per s")
    assert usual == GroupLimit("q", None, 3, "10/s")
    queue.set_group_limit("Acme", concurrency=20)
    for _ in range(2):
        own = queue.set_group_limit("Acme", rate="1/m")
    assert own == GroupLimit("q", "Acme", 20, "1/m")
    assert queue.get_group_limits() == [usual, own] and queue.get_limits() == []

    queue.set_group_limit("Acme", concurrency=None)
    assert sql("select concurrency, rate from conveyor.limit_of_group('q', 'Acme')") == [(3, "1/m")]
    assert queue.set_group_limit("Acme", rate=None) == GroupLimit("q", "Acme", None, None)
    assert not queue.clear_group_limit("Acme") and queue.clear_group_limit()
    assert sql(HISTORY) == [
        ("__all__", "concurrency 3, rate 10/s"),
        ("Acme", "concurrency 20"),
        ("Acme", "concurrency 20, rate 1/m"),
        ("Acme", "rate 1/m"),
        ("Acme", "cleared"),
        ("__all__", "cleared"),
    ]
    for group, settings, cause in (
        ("acme", {}, "needs a concurrency"),
        ("acme", {"rate": "fast"}, "is not a rate"),
        ("acme", {"concurrency": 0}, "must be from 1"),
        ("*", {"concurrency": 1}, "matches nothing"),
    ):
        with pytest.raises(InvalidValue, match=cause):
            queue.set_group_limit(group, **settings)


def test_an_operator_writes_the_table_under_the_same_checks(new_role, sync_app, url, sql):
    sync_app.store.grant(role := new_role(), "operator")
    insert = "insert into conveyor.group_limits values (%s, %s, %s, %s)"
    with Sql.connect(changed(url, user=role, password="secret"), autocommit=True) as operator:
        for row, cause in (
            (("__all__", "a", 1, None), "one queue"),
            (("q", "a ", 1, None), "group_name .* stray spaces"),
            (("q", "a", None, None), "needs a concurrency"),
        ):
            with pytest.raises(psycopg.errors.CheckViolation, match=cause):
                operator(insert, *row)
        operator(insert, "q", "a", 1, None)
        operator("update conveyor.group_limits set group_name = 'b'")
        operator("select conveyor.set_group_limit('q', 'b', rate => '5 per min')")
    sql("truncate conveyor.group_limits")
    assert sql(HISTORY) == [
        ("a", "concurrency 1"),
        ("a", "cleared"),
        ("b", "concurrency 1"),
        ("b", "concurrency 1, rate 5/min"),
        ("b", "cleared"),
    ]


def test_a_misspelt_group_is_warned_of_and_a_long_list_only_at_its_start(sync_app, sql, caplog):
    queue = sync_app.queue()
    queue.add("a", group="acme")
    queue.set_group_limit("acme", concurrency=1)
    queue.set_group_limit(concurrency=1)
    assert not caplog.messages
    queue.set_group_limit("acmee", concurrency=1)
    assert 'Did you mean "acme"?' in caplog.text
    sql.add_notice_handler((notices := []).append)
    sql("insert into conveyor.group_limits select 'q', 'g' || n, 1 from generate_series(1, 200) n")
    assert len(notices) == 20


@pytest.mark.slow
def test_the_command_sets_them_and_keeps_its_list_short(cli, sql):
    sql("insert into conveyor.group_limits select 'q', 'g' || n, 1 from generate_series(1, 50) n")
    listed = cli("limit", "q", "--each-group", "--concurrency", "3").stdout
    assert "(each)" in listed and "and 41 more" in listed
    shown = json.loads(cli("limit", "q", "--group", "g7", "--rate", "2/s", "--json").stdout)
    assert [tuple(row.values()) for row in shown] == [("q", None, 3, None), ("q", "g7", 1, "2/s")]
    assert cli("limit", "q", "--group", "g7", "--job-name", "a", "--clear").returncode == 2
