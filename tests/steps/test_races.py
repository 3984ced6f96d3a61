"""A signal races with its job's suspension, and with its timeout. No poll comes to the rescue."""

import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import psycopg
import pytest

from conveyor_pg import NewJob, SignalTimeout, Snooze, Steps
from tests.soak.sabotage import rewrite
from tests.support import PROMPTLY, wait_for, wait_for_state, wait_until_asleep

AT_ONCE, WAVE = 8, 50
SEND = """create function send(job bigint, name text, out reply text, out state text) language plpgsql as $$
          begin
            reply := conveyor.signal(job, name, '"sent"');
            state := (select j.state from conveyor.jobs j where id = job);
          end $$"""
# A job that has had its signal and still waits for it has hung for good.
HUNG = """state = 'delayed' and run_at > now() + '1 day' and exists (
            select from conveyor.steps where (job_id, name) = (id, 'first') and finished_at is not null)"""
PROGRESS = f"""select count(*) filter (where state <> 'completed'), count(*) filter (where {HUNG})
               from conveyor.jobs"""
ORDERS = {("first", "active"), ("first", "waiting"), ("second", "sent"), ("second", "timed-out")}


class Races:
    """Each job runs both races, and is then replayed."""

    def __init__(self, app, url, sql, tolerated=()):
        sql(SEND)
        self.tolerated = tolerated
        self.queue, self.sql, self.random = app.queue(), sql, random.Random(1)
        self.orders, self.connections = Counter(), SimpleQueue()
        self.sends, self.passes, self.seen = {}, Counter(), defaultdict(list)
        for _ in range(AT_ONCE):
            connection = psycopg.connect(url, autocommit=True, options="-c deadlock_timeout=10ms")
            self.connections.put(app.cleanup.enter_context(connection))
        self.senders = app.cleanup.enter_context(ThreadPoolExecutor(AT_ONCE))
        app.worker(self.handle, concurrency=AT_ONCE, poll_interval=60)

    def handle(self, job):
        steps, has_raced = Steps(job), (job.id, "first") in self.sends
        try:
            steps.wait_for("first")
        finally:
            if not has_raced:  # The wait is on record, and the job is about to be suspended.
                self.start(job.id, "first")
        self.passes[job.id] += 1
        if (
            self.passes[job.id] == 2
        ):  # The next wait is due, and its timeout is about to be recorded.
            self.start(job.id, "second")
        try:
            self.seen[job.id].append(steps.wait_for("second", 0.001))
        except SignalTimeout:
            self.seen[job.id].append("timed-out")
        if len(self.seen[job.id]) == 1:
            raise Snooze(0)

    def start(self, job_id, name):
        """Either side may get a head start, of 0.1 to 10 ms."""
        lead = self.random.choice([-1, 1]) * 10 ** self.random.uniform(-4, -2)
        self.sends[job_id, name] = self.senders.submit(self.send, job_id, name, max(lead, 0))
        time.sleep(max(-lead, 0))

    def send(self, job_id, name, delay):
        time.sleep(delay)
        connection = self.connections.get()
        try:
            while True:
                with suppress(self.tolerated):
                    return connection.execute(
                        "select * from send(%s, %s)", [job_id, name]
                    ).fetchone()
        finally:
            self.connections.put(connection)

    def run_wave(self):
        """Returns the kinds of fault that it met."""
        jobs = self.queue.add_bulk([NewJob("n", max_attempts=1)] * WAVE)
        [(_, hung)] = wait_for(
            lambda: [row for row in self.sql(PROGRESS) if row[0] == row[1]], 40, 0.02
        )
        faults = {"hung"} if hung else set()
        for job in jobs:
            self.orders["first", self.sends[job.id, "first"].result()[1]] += 1
            if seen := self.seen[job.id]:
                reply, _ = self.sends[job.id, "second"].result()
                self.orders["second", reply] += 1
                if seen != [reply, reply]:
                    faults.add("disagreed")
        self.sql("delete from conveyor.jobs")
        return faults


@pytest.mark.slow
def test_in_a_thousand_races_no_job_hangs_and_every_replay_agrees(sync_app, url, sql):
    races = Races(sync_app, url, sql)
    for wave in range(1, 201):
        assert not races.run_wave()
        if wave * WAVE >= 1000 and all(races.orders[order] >= 50 for order in ORDERS):
            return
    pytest.fail(f"one side seldom won: {races.orders}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "faults"),
    [
        (("wake_time", "when finished_at is not null or", "when"), {"hung"}),
        (("signal", " for no key update", ""), {"hung", "disagreed"}),
    ],
    ids=["the fresh look", "the row lock"],
)
def test_the_races_are_lost_without_their_guard(sync_app, url, sql, change, faults):
    rewrite(sql, *change)
    races, found = Races(sync_app, url, sql, psycopg.errors.DeadlockDetected), set()
    assert any(faults <= (found := found | races.run_wave()) for _ in range(200)), found


def test_a_repeated_signal_wakes_a_worker_that_skipped_the_job_for_it(sync_app, sql, console):
    queue = sync_app.queue()
    job = queue.add("n")
    assert queue.signal(job.id, "go")
    assert queue.signal(job.id, "go", connection=console) == "duplicate"
    sync_app.worker(lambda job: Steps().wait_for("go"), poll_interval=60)
    wait_until_asleep(sql)
    console.commit()
    wait_for_state(queue, job, "completed", PROMPTLY)
