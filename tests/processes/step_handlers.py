"""Handlers with steps, for child processes. Each call of a step's function adds a line to a file."""

import asyncio
import os
import signal
from pathlib import Path

import psycopg

from conveyor_pg import AsyncSteps, Queue, Steps, Store, get_current_job
from tests.processes.handlers import Point, wait_for_file

queue = Queue("q", store=Store())


def note(folder: str, name: str) -> Point:
    with Path(folder, "calls").open("a") as calls:
        calls.write(f"{name}\n")
    return Point(len(name))


@queue.task(backoff=0)
def killed(folder: str) -> int:
    steps = Steps()
    point = steps.run("before", note, folder, "before")
    with psycopg.connect(os.environ["CONVEYOR_DATABASE_URL"]) as connection:

        def insert() -> None:
            connection.execute("insert into effects default values")

        steps.run("insert", insert, connection=connection)
        if get_current_job().attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    if get_current_job().attempt == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return point.x + steps.wait_for("go", data_type=Point).x


@queue.task(max_attempts=1)
async def gathered(folder: str) -> list[int]:
    steps = AsyncSteps()
    signalled, _, *points = await asyncio.gather(
        steps.wait_for("go", data_type=Point),
        steps.sleep("nap", 0.01),
        *(steps.run(name, note, folder, name) for name in ("a", "bb")),
    )
    return [point.x for point in (signalled, *points)]


@queue.task(max_attempts=1)
def pausable(folder: str) -> None:
    def slow() -> None:
        note(folder, "slow")
        wait_for_file(Path(folder, "gate"))

    steps = Steps(pausable=True)
    steps.run("slow", slow)
    steps.run("next", note, folder, "next")
