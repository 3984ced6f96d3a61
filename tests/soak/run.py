"""Drives one soak. The seed fixes the faults and their order; timing is up to the machine."""

import random
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg

from conveyor_pg import DatabaseError, NewJob, Queue, Store
from tests.cluster import TERMINATE, Cluster
from tests.soak import check
from tests.support import CLI, ROOT, environment, kill, wait_for

LEASE = 4
WORKERS = 3
MAX_CONNECTIONS = 5 * WORKERS  # two that claim, the listener, the heartbeat and maintenance
NAMES = ["alpha", "beta", "gamma"]
FAULTS = ["kill", "freeze", "partition", "lose_reply", "terminate", "restart", "crash", "fail_over"]
ACTIVE = "select id, started_at from conveyor.jobs where state = 'active'"


class Soak:
    def __init__(self, seed, jobs, faults, sabotage=None):
        """`faults` is a list of names. `sabotage` takes a safeguard out, to test the checker."""
        self.seed, self.jobs, self.faults, self.sabotage = seed, jobs, faults, sabotage
        self.random = random.Random(seed)
        self.record, self.done = check.Record(), Counter()
        self.is_over = threading.Event()

    def run(self):
        with ExitStack() as self.cleanup:
            self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.cluster = self.cleanup.enter_context(Cluster())
            if self.sabotage:
                self.sabotage(self.cluster)
            self.queue = Queue("soak", store=self.cleanup.enter_context(Store(self.cluster.url)))
            self.routes = [self.cluster.proxied() for _ in range(WORKERS)]
            self.workers = [self._spawn(slot) for slot in range(WORKERS)]
            wait_for(lambda: len(self.queue.store.get_workers()) == WORKERS, 60)
            self.queue.every(0.1, "alpha", {"tick": True})
            self._make_trouble()
            self.queue.remove_schedule("alpha")
            return self._judge()

    def _spawn(self, slot):
        env = environment(self.routes[slot][0], SOAK_FOLDER=str(self.folder), SOAK_LEASE=str(LEASE))
        command = [*CLI, "worker", "tests.soak.worker:worker", "--log-level", "ERROR"]
        self.cleanup.callback(kill, process := subprocess.Popen(command, cwd=ROOT, env=env))
        return process

    def _make_trouble(self):
        threads = [threading.Thread(target=self._produce, args=[n]) for n in range(2)]
        threads.append(threading.Thread(target=self._pause_and_resume))
        for thread in threads:
            thread.start()
        try:
            for fault in self.faults:
                time.sleep(self.random.uniform(0.2, 1))
                getattr(self, fault)(self.random.randrange(WORKERS))
                self.done[fault] += 1
            wait_for(lambda: len(self.record.added) >= self.jobs, 3600, 0.1)
        finally:
            self.is_over.set()
            for thread in threads:
                thread.join()

    def _produce(self, number):
        rng = random.Random(f"{self.seed} producer {number}")
        while not self.is_over.wait(0.005):
            # Spread over the faults, but never stop: a fault must find work in flight.
            share = (self.done.total() + 1) / max(len(self.faults), 1)
            size = rng.randint(1, 200) if len(self.record.added) < self.jobs * share else 3
            batch = [
                NewJob(
                    rng.choice(NAMES),
                    {
                        "sleep": rng.choices([0, 0.005, 0.3], [80, 19, 1])[0],
                        "failures": rng.random() < 0.02,
                    },
                    priority=rng.randint(0, 2),
                    delay=rng.choices([0, 0.2], [95, 5])[0],
                    backoff=0.05,
                    max_stalls=100,
                )
                for _ in range(size)
            ]
            with suppress(DatabaseError):  # not acknowledged, so not promised
                self.record.added.update(job.id for job in self.queue.add_bulk(batch))
                if rng.random() < 0.3:
                    rng.choice(
                        [self._add_flow, self._add_keyed, self._add_and_cancel, self._add_snoozer]
                    )(rng)

    def _add_flow(self, rng):
        def node(depth):
            children = [node(depth - 1) for _ in range(rng.randint(1, 3) if depth else 0)]
            data = {"children": len(children), "failures": rng.random() < 0.1}
            return NewJob(
                rng.choice(NAMES),
                data,
                queue_name="soak",
                children=children,
                backoff=0.05,
                max_stalls=100,
            )

        level = [self.queue.store.add_flow(node(2))]
        while level:
            self.record.added.update(job.id for job in level)
            level = [child for job in level for child in job.children]

    def _add_keyed(self, rng):
        job = self.queue.add(
            rng.choice(NAMES),
            {"sleep": 0.02},
            dedup_key=rng.choice("abc"),
            dedup_scope="queue",
            max_stalls=100,
        )
        self.record.added.add(job.id)
        if not job.is_duplicate:
            self.record.keyed[job.dedup_key].append((job.id, time.time()))

    def _add_and_cancel(self, rng):
        job = self.queue.add(rng.choice(NAMES), {"sleep": 2}, priority=rng.choice([-1, 3]))
        time.sleep(0.005)
        self.queue.cancel(job.id)
        self.record.cancelled.add(job.id)

    def _add_snoozer(self, rng):
        self.record.added.add(
            self.queue.add(rng.choice(NAMES), {"snooze": True}, max_stalls=100).id
        )

    def _pause_and_resume(self):
        rng, console = random.Random(f"{self.seed} pauser"), None
        while not self.is_over.wait(rng.uniform(0.02, 0.2)):
            name = rng.choice([*NAMES, None])
            try:
                if console is None or console.closed:
                    console = psycopg.connect(
                        self.cluster.url, autocommit=True, target_session_attrs="primary"
                    )
                if rng.random() < 0.5:
                    self.queue.pause(name)
                else:
                    console.execute(
                        "insert into paused_job_names values ('soak', %s)", [name or "__all__"]
                    )
                active = {(job_id, at.timestamp()) for job_id, at in console.execute(ACTIVE)}
                from_time = time.time()
                time.sleep(rng.choices([0.02, 1], [95, 5])[0])
                self.record.pauses.append(check.PauseWindow(name, active, from_time, time.time()))
            except (DatabaseError, psycopg.Error):
                pass
            wait_for(lambda name=name: self._try_to_resume(name), 600, 0.05)
        if console is not None:
            console.close()

    def _try_to_resume(self, name):
        with suppress(DatabaseError):
            return self.queue.resume(name)

    def _cut(self, slot, begin, end):
        """For less than the lease or for more, at random. Only the longer may repeat a job."""
        is_long, began = self.sabotage or self.random.random() < 0.5, time.time()
        begin()
        time.sleep(LEASE + 1.5 if is_long else 0.5)
        end()
        return check.Cut(self.workers[slot].pid, began, time.time()), is_long

    def kill(self, slot):
        slot = slot or 1  # the first worker lives throughout, so that a leak would show
        began = time.time()
        kill(self.workers[slot])
        self.record.cuts.append(check.Cut(self.workers[slot].pid, began, time.time()))
        self.workers[slot] = new = self._spawn(slot)
        wait_for(
            lambda: self.cluster.sql("select 1 from conveyor.workers where pid = %s", new.pid),
            60,
            0.1,
        )

    def freeze(self, slot):
        send = self.workers[slot].send_signal
        cut, is_long = self._cut(slot, lambda: send(signal.SIGSTOP), lambda: send(signal.SIGCONT))
        self.record.cuts += [cut] if is_long else []

    def partition(self, slot):
        proxies = self.routes[slot][1]
        cut, _ = self._cut(
            slot, lambda: [p.partition() for p in proxies], lambda: [p.heal() for p in proxies]
        )
        # However short, it can leave a new connection silent for connect_timeout: past this lease.
        self.record.cuts.append(cut)

    def lose_reply(self, slot):
        for proxy in self.routes[slot][1]:
            proxy.lose_reply(b"sleep")

    def terminate(self, slot):
        self.cluster.sql(TERMINATE)

    def restart(self, slot):
        self.cluster.primary.stop()
        self.cluster.primary.start()

    def crash(self, slot):
        self.cluster.primary.stop(crash=True)
        time.sleep(self.random.choice([0, LEASE + 1]))
        self.cluster.primary.start()

    def fail_over(self, slot):
        self.cluster.fail_over()

    def _judge(self):
        def unfinished():
            return sum(
                row.runnable + row.held + row.delayed + row.running
                for row in self.queue.get_backlog()
            )

        # Until all is done, or nothing has moved for long enough for any rescue.
        left, since = None, time.monotonic()
        while (now := unfinished()) and time.monotonic() < since + 8 * LEASE:
            left, since = now, since if now == left else time.monotonic()
            time.sleep(0.2)
        self.queue.store.close()
        connections = "select count(*) from pg_stat_activity where application_name = 'conveyor-pg'"
        with suppress(AssertionError):
            wait_for(lambda: self.cluster.sql(connections)[0][0] <= MAX_CONNECTIONS, 15, 0.2)
        [(open_now,)] = self.cluster.sql(connections)
        stored = {
            row[0]: row[1:]
            for row in self.cluster.sql("select id, state, result from conveyor.jobs")
        }
        record = self.record
        record.read_workers(self.folder)
        violations = check.violations(record, stored)
        if open_now > MAX_CONNECTIONS:
            violations["leaked connections"] = [open_now]
        samples = max(record.resources.values(), key=len)
        figures = {
            "jobs": len(record.added),
            "pauses": len(record.pauses),
            "ticks": len(record.ticks),
            "faults": dict(self.done),
            "runs repeated after a fault": sum(
                (job_id, run.claimed_at) not in record.planned_failures
                for job_id, runs in record.runs.items()
                for run in runs[:-1]
            ),
            "one worker's threads, open files and peak MiB": [
                samples[len(samples) // 4],
                samples[-1],
            ],
            "connections at the end": open_now,
        }
        return figures, violations


def shuffled_faults(seed, count):
    """Every kind, as evenly as the count allows."""
    faults = (FAULTS * count)[:count]
    random.Random(seed).shuffle(faults)
    return faults
