"""The soak's handler for jobs with steps. Each step returns the time of the claim that ran it."""

import asyncio
import os
import time
from contextlib import asynccontextmanager

import psycopg

from conveyor_pg import AsyncSteps, DatabaseError, NewJob, SignalTimeout, Snooze
from conveyor_pg.values.steps import Suspended
from tests.soak.check_steps import CHILDREN

PLAIN_STEPS = "abcdef"


class StepHandler:
    def __init__(self, write):
        self._write, self._lock, self._connection = write, asyncio.Lock(), None

    async def __call__(self, job, claimed_at):
        try:
            if "steps" in job.data:
                await self._take_steps(job, claimed_at)
            if seconds := job.data.get("slow step"):  # No other claim has a step of this name.
                await AsyncSteps(job).run(f"slow {claimed_at}", asyncio.sleep, seconds, claimed_at)
        except Suspended:
            self._write("failed", job.id, claimed_at)
            raise
        except (psycopg.Error, DatabaseError):  # on the handler's own connection
            self._write("failed", job.id, claimed_at)
            raise Snooze(0.05) from None

    async def _take_steps(self, job, claimed_at):
        steps = AsyncSteps(job, pausable=True)

        async def work(name, connection=None):
            if connection:
                await connection.execute("insert into charges values (%s)", [job.id])
            await asyncio.sleep(job.data["steps"] if name == "e" else 0.002)
            self._write("step ran", job.id, name, claimed_at, time.time())
            return claimed_at

        def note(name, value):
            self._write("step returned", job.id, name, value)

        for name in PLAIN_STEPS:
            note(name, await steps.run(name, work, name))
        async with self._transaction() as connection:
            charged = await steps.run("charge", work, "charge", connection, connection=connection)
        note("charge", charged)
        note("approval", await steps.wait_for("approval"))
        try:
            note("reminder", await steps.wait_for("reminder", 0.2))
        except SignalTimeout:
            note("reminder", "timed out")
        parts = [NewJob("beta", {"child of": job.id}, priority=-1, max_stalls=100)] * CHILDREN
        note("parts", repr(await steps.children("parts", parts)))

    @asynccontextmanager
    async def _transaction(self):
        """It passes through no proxy, so a worker that is cut off can still try to commit."""
        async with self._lock:
            if self._connection is None or self._connection.closed:
                self._connection = await psycopg.AsyncConnection.connect(
                    os.environ["SOAK_DIRECT_URL"], autocommit=True, target_session_attrs="primary"
                )
            async with self._connection.transaction():
                yield self._connection
