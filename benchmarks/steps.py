"""Durable steps: the entrants of their race, and what jobs that wait cost the rest.

python -m benchmarks.steps URL drain ARGUMENTS_AS_JSON
"""

import json
import os
import sys

from benchmarks import scenarios
from benchmarks.scenarios import fill, sql
from conveyor_pg import migrate

RACE = "steps, race: 100 jobs of ten steps at once"
# Each entrant's contestant, and the settings to try. Only the best of them is raced.
ENTRANTS = {
    "conveyor": ("conveyor", [{"is_async": True}]),
    "conveyor, def handlers": ("conveyor", [{"is_async": False}]),
    "conveyor, processes": ("conveyor", [{"is_async": False, "processes": n} for n in (32, 8)]),
    **{
        label: ("dbos", [{"is_async": is_async, "pool_size": n} for n in (20, 5, 80)])
        for label, is_async in (("dbos", True), ("dbos, def workflows", False))
    },
}
SCENARIOS = {
    "steps, plain drain: no job waits": ("drain", {"waiting": 0}),
    "steps, plain drain: 1,000,000 wait for a signal": ("drain", {"waiting": 1_000_000}),
}


def drain(url, waiting):
    """The jobs that wait are in the same queue, as `wait_for` with no timeout leaves them."""
    fill(url, waiting, state="delayed", run_at="'9000-01-01T00:00Z'")
    sql(url, "update conveyor.jobs set has_steps = true, min_revision = 2, claim = 1")
    sql(url, """insert into conveyor.steps (job_id, kind, name, awaited_by)
                select id, 'signal', 'approval', claim from conveyor.jobs""")  # fmt: skip
    sql(url, "vacuum analyze conveyor.steps")
    return scenarios.drain(url)


if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
