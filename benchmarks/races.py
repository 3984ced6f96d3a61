"""The races against other queues: what each measures, who takes part, and our target."""

from typing import NamedTuple

from benchmarks import steps

SYNC_PEERS = ("pgqueuer", "awa", "procrastinate", "dbos", "celery")
PYTHON_PEERS = (*SYNC_PEERS, "oban", "bullmq")
NOT_PYTHON = "graphile"
NOT_DURABLE = "celery"
NODE_TARGET = 1.25


class Race(NamedTuple):
    workload: str
    arguments: dict
    target: float  # This is our lead over the best Python peer.
    peers: tuple = PYTHON_PEERS


def _drain(concurrency, jobs, target, *more_peers):
    arguments = {"concurrency": concurrency, "jobs": jobs}
    return Race("drain", arguments, target, (*PYTHON_PEERS, *more_peers))


def _distant(concurrency, target):
    arguments = {"concurrency": concurrency, "jobs": 300 * concurrency, "distant": True}
    return Race("drain", arguments, target)


RACES = {
    "drain, concurrency 1": _drain(1, 20_000, 2.5),
    "drain, concurrency 10": _drain(10, 100_000, 4, NOT_PYTHON),
    "drain, concurrency 100": _drain(100, 200_000, 3, NOT_PYTHON),
    "drain, concurrency 1000": _drain(1000, 200_000, 3),
    "server 2 ms away, concurrency 10": _distant(10, 1.75),
    "server 2 ms away, concurrency 100": _distant(100, 2.1),
    "bulk enqueue": Race("add_bulk", {}, 2),
    "single enqueue, async": Race("add_async", {}, 1.1),
    "single enqueue, sync": Race("add_sync", {}, 1.1, SYNC_PEERS),
    "enqueue from 100 tasks": Race("add_from_tasks", {}, 5),
    "enqueue from 100 threads": Race("add_from_threads", {}, 5, SYNC_PEERS),
    "latency from enqueue": Race("latency", {"event": "add"}, 1.1),
    "latency from resume": Race("latency", {"event": "resume"}, 1.1, ("awa", "oban", "bullmq")),
    "groups, ordered race: 1,000 groups": Race(
        "drain",
        {"concurrency": 100, "jobs": 150_000, "groups": 1000},
        10,
        ("dbos", "procrastinate"),
    ),
    "isolation race: handlers in child processes": Race("drain_in_processes", {}, 3, ("celery",)),
    steps.RACE: Race("take_steps", {}, 20, ("dbos",)),
}
# These targets are for a figure of our own, by title and unit. It must be at least this.
FLOORS = {("old transaction, 60 s", "% of full speed at its end"): 80}
# The word "targets" on the command line stands for these.
HEADLINE = ("drain, concurrency", "2 ms away", "enqueue", "latency from", "old transaction")
