"""The short soak, and proof that its checker notices a missing safeguard."""

import re

import pytest

from tests.soak.run import FAULTS, Soak, shuffled_faults

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_binaries")]


def rewrite(pattern, replacement, *functions):
    """Changes the text of functions in the soak's own database."""

    def sabotage(cluster):
        for function in functions:
            [(source,)] = cluster.sql(
                "select pg_get_functiondef(%s::regproc)", f"conveyor.{function}"
            )
            assert re.search(pattern, source)
            cluster.sql(re.sub(pattern, replacement, source))

    return sabotage


def test_every_promise_holds_through_every_kind_of_fault():
    figures, violations = Soak(1, 10_000, shuffled_faults(1, len(FAULTS))).run()
    assert violations == {}
    assert (
        figures["jobs"] >= 10_000
        and figures["pauses"] > 5
        and len(figures["faults"]) == len(FAULTS)
    )


def finds(kinds, *arguments):
    """A race is a matter of chance, so a few soaks may be needed to lose one."""
    return any(kinds & Soak(seed, *arguments).run()[1].keys() for seed in range(8))


def test_the_checker_fails_without_the_barrier():
    def sabotage(cluster):
        rewrite(r"pg_advisory_xact_lock\(.*\)", "true", "take_barrier")(cluster)
        # A slow claim makes the race easy to lose.
        rewrite("return claimed;", r"perform pg_sleep(0.03); \g<0>", "start_jobs")(cluster)

    assert finds({"became active under a pause"}, 1000, ["lose_reply"] * 4, sabotage)


def test_the_checker_fails_without_the_ownership_guard():
    guard = "state = 'active' and claim = .* and worker_id = worker"
    kinds = {"result from a stale claim", "ran twice with no fault to explain it"}
    assert finds(kinds, 5000, ["freeze"], rewrite(guard, "true", "complete_jobs", "return_jobs"))
