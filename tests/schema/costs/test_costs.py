"""At ten times the size, no statement may cost more than its job needs, whatever the statistics."""

from pathlib import Path

import pytest

from conveyor_pg.testing.fixtures import new_database
from tests.conftest import Sql
from tests.schema.costs.meter import STATEMENTS, Cost, Meter
from tests.schema.costs.tour import Tour
from tests.support import stop_autovacuum

SMALL, LARGE = 2_000, 20_000
CROWD = Path(__file__).with_name("crowd.sql").read_text()

# What may read in proportion to the size, and why it must. Nothing may lock more.
LINEAR = {
    "report_on_everything": "it counts or lists everything",
    "claim_from_the_head": "behind a large held backlog, it probes each name once",
    "workers/set_worker_paused": "it returns the worker's load, for which it counts the active jobs",
    "workers/prune_jobs": "a whole sweep reads what it must keep, and then rests in proportion",
    "statistics/count_finished_jobs": "it probes each name, and then rests in proportion",
    "reports/get_old_group_pauses": "only the doctor asks, and an index would slow every pause",
    "workers/forget_dead_workers": "an index on the time of a lease would slow every heartbeat",
}


def measure(server_url, template, monkeypatch, size, statistics):
    with (
        new_database(server_url, f"template {template}") as url,
        Sql.connect(url, autocommit=True) as sql,
    ):
        stop_autovacuum(sql)
        meter = Meter(sql)
        tour = Tour(url, sql, meter, monkeypatch)
        if (
            statistics == "stale"
        ):  # They are taken, and plans are cached, while the tables are tiny.
            tour._take(is_measured=False)
            sql("vacuum analyze")
            for _ in range(6):
                tour._take(is_measured=False)
        with Sql.connect(url) as loader:
            loader(f"set costs.size = {size}; set client_min_messages = error; {CROWD}")
        if statistics == "fresh":
            sql("vacuum analyze")
        tour._take(is_measured=False)  # So that the measured tour finds what an earlier one leaves.
        tour._take(is_measured=True)
        return meter.costs


def allowance(key, small):
    if (
        "reports/estimate_crowds" in key
    ):  # It reads nothing of a small table, and a sample of a large one.
        return Cost(30_000, 200_000, 0)
    if LINEAR.keys() & {*key, key}:  # With more rows, an index scan may visit a page for each.
        pages, rows = 14 * (small.pages + small.rows_read / 4), 14 * small.rows_read
    else:
        pages, rows = 1.5 * small.pages, 1.5 * small.rows_read
    return Cost(pages + 50, rows + 200, small.rows_locked + 10)


@pytest.mark.slow
@pytest.mark.parametrize("statistics", ["fresh", "stale", "none"])
def test_no_statement_costs_more_than_it_needs(server_url, template, monkeypatch, statistics):
    small, large = (
        measure(server_url, template, monkeypatch, n, statistics) for n in (SMALL, LARGE)
    )
    assert STATEMENTS - {name for _, name in large} == set(), "add these to the tour"
    too_costly = [
        f"{key}: {small[key]} -> {cost}"
        for key, cost in large.items()
        if any(actual > most for actual, most in zip(cost, allowance(key, small[key]), strict=True))
    ]
    assert not too_costly, "\n".join(too_costly)
