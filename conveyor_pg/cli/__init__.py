"""The `conveyor-pg` command."""

from conveyor_pg.cli import (
    add,
    admin,
    changes,
    dashboard,
    demo,
    jobs,
    limits,
    metrics,
    one_job,
    pauses,
    run_times,
    status,
    steps,
    worker,
)
from conveyor_pg.cli.app import main

__all__ = [
    "add",
    "admin",
    "changes",
    "dashboard",
    "demo",
    "jobs",
    "limits",
    "main",
    "metrics",
    "one_job",
    "pauses",
    "run_times",
    "status",
    "steps",
    "worker",
]
