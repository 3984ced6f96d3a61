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
from tests.soak import check, check_steps
from tests.support import CLI, ROOT, environment, kill, wait_for

LEASE = 4
WORKERS = 3
MAX_CONNECTIONS = 5 * WORKERS  # two that claim, the listener, the heartbeat and maintenance
NAMES = ["alpha", "beta", "gamma"]
FAULTS = ["kill", "freeze", "partition", "lose_reply", "terminate", "restart", "crash", "fail_over"]
ACTIVE = "select id, started_at from conveyor.jobs where state = 'active'"
HOLD = "soak"  # A resume under the default hold could skip a failed ordered job.
PAUSE_NAME = "insert into paused_job_names values ('soak', %s, %s)"
PAUSE_GROUP = """insert into conveyor.paused_groups (queue_name, job_name, hold, group_name)
                 values ('soak', %s, %s, %s)"""
BUSY_GROUPS = """select group_name from conveyor.jobs where state = 'active' and group_name like 'tenant%'
                 order by id desc"""
RETRY = """select conveyor.restart_jobs(array(
             select id from conveyor.jobs where state = 'failed' and data ? 'doomed'))"""
# With no ticket and no check, a grouped job that is waiting is stranded, and not worth waiting for.
UNFINISHED = """select count(*) from conveyor.jobs
                where state not in ('completed', 'cancelled') and (
                  state <> 'waiting' or group_name is null
                  or exists (table conveyor.tickets) or exists (table conveyor.group_checks))"""
AWAITED = "select job_id, name from conveyor.steps where kind = 'signal' and finished_at is null"
STEPS = """select job_id, name, result, date_part('epoch', created_at) from conveyor.steps
           where kind = 'run'"""
TAKING_STEPS = """select pid from conveyor.workers w join conveyor.jobs j on j.worker_id = w.id
                  where j.state = 'active' and j.data ? 'steps'"""
CHILDREN = "select data -> 'child of' from conveyor.jobs where data ? 'child of'"
# The sweep would hide a job that has lost its ticket.
NO_SWEEP = """create or replace function conveyor.sweep_groups(
                queue text, inout ticket_group text, inout gate_group text, out has_acted boolean
              ) language sql as $$ select '', '', false $$"""


class Soak:
    # A name has a limit for only part of the time, as its queue then claims in another way.
    name_limits = (None, None, None, 4, 12)

    def __init__(self, seed, jobs, faults):
        """`faults` is a list of names."""
        self.seed, self.jobs, self.faults = seed, jobs, faults
        self.random = random.Random(seed)
        self.record, self.done = check.Record(), Counter()
        self.is_over = threading.Event()

    def run(self):
        with ExitStack() as self.cleanup:
            self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.cluster = self.cleanup.enter_context(Cluster())
            self._prepare_database()
            self.queue = Queue("soak", store=self.cleanup.enter_context(Store(self.cluster.url)))
            self.routes = [self.cluster.proxied() for _ in range(WORKERS)]
            self.workers = [self._spawn(slot) for slot in range(WORKERS)]
            wait_for(lambda: len(self.queue.store.get_workers()) == WORKERS, 60)
            self.queue.every(0.1, "alpha", {"tick": True}, priority=-1)  # ahead of any backlog
            self._make_trouble()
            self.queue.remove_schedule("alpha")
            return self._judge()

    def _prepare_database(self):
        self.cluster.sql(NO_SWEEP)
        self.cluster.sql("create table charges (job_id bigint)")

    def _spawn(self, slot):
        env = environment(self.routes[slot][0], SOAK_FOLDER=str(self.folder), SOAK_LEASE=str(LEASE))
        env["SOAK_DIRECT_URL"] = self.cluster.url
        command = [*CLI, "worker", "tests.soak.worker:worker", "--log-level", "ERROR"]
        self.cleanup.callback(kill, process := subprocess.Popen(command, cwd=ROOT, env=env))
        return process

    def _make_trouble(self):
        threads = [threading.Thread(target=self._produce, args=[n]) for n in range(2)]
        threads += [
            threading.Thread(target=self._pause_and_resume, args=[of]) for of in (False, True)
        ]
        threads += [threading.Thread(target=t) for t in (self._change_limits, self._drive_steps)]
        for thread in threads:
            thread.start()
        try:
            for fault in self.faults:
                time.sleep(self.random.uniform(0.2, 1))
                getattr(self, fault)(self._aim(self.random.randrange(WORKERS)))
                self.done[fault] += 1
            wait_for(lambda: len(self.record.added) >= self.jobs, 3600, 0.1)
        finally:
            self.is_over.set()
            for thread in threads:
                thread.join()

    def _aim(self, slot):
        """Prefers a worker that is running a job with steps, as those jobs are few."""
        with suppress(psycopg.Error):
            busy = {pid for (pid,) in self.cluster.sql(TAKING_STEPS)}
            turns = [(slot + turn) % WORKERS for turn in range(WORKERS)]
            return next((each for each in turns if self.workers[each].pid in busy), slot)
        return slot

    def _produce(self, number):
        rng = random.Random(f"{self.seed} producer {number}")
        while not self.is_over.wait(0.005):
            # Spread over the faults, but never stop: a fault must find work in flight.
            share = (self.done.total() + 1) / max(len(self.faults), 1)
            size = rng.randint(1, 200) if len(self.record.added) < self.jobs * share else 3
            batch = [self._new_job(rng) for _ in range(size)]
            with suppress(DatabaseError):  # not acknowledged, so not promised
                asked_at, added = time.time(), self.queue.add_bulk(batch)
                call = check.Call(asked_at, time.time())
                self.record.added.update(job.id for job in added)
                for job in added:
                    if job.ordered:
                        self.record.ordered[job.group][job.id] = call
                if rng.random() < 0.3:
                    rng.choice(
                        [self._add_flow, self._add_keyed, self._add_and_cancel, self._add_snoozer]
                    )(rng)

    def _new_job(self, rng):
        """Groups come and go, so that later work cannot cover for a group that was stranded."""
        age = len(self.record.added)
        tenant, order = (
            f"tenant-{age // 300 + rng.randrange(10)}",
            f"order-{age // 30 + rng.randrange(30)}",
        )
        group = rng.choices([None, tenant, order], [70, 20, 10])[0]
        ordered = group is not None and rng.random() < (0.1 if group == tenant else 0.7)
        data = {
            "sleep": rng.choices([0, 0.005, 0.3], [30, 69, 1] if group else [80, 19, 1])[0],
            "failures": rng.random() < 0.02,
        }
        is_doomed = ordered and rng.random() < 0.02
        return NewJob(
            rng.choice(NAMES),
            {"doomed": True} if is_doomed else data,
            group=group,
            ordered=ordered,
            priority=rng.randint(0, 2),
            delay=rng.choices([0, 0.2], [95, 5])[0],
            max_attempts=1 if is_doomed else 3,
            backoff=0.05,
            max_stalls=100,
        )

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

    def _drive_steps(self):
        """Adds a few jobs with steps and pauses their group under them. A few are signalled early."""
        rng, steps = random.Random(f"{self.seed} steps"), self.record.steps
        while not self.is_over.is_set():
            group = f"steps-{len(steps.added)}-group"
            with suppress(DatabaseError, psycopg.Error):
                early = rng.choice(self._add_stepped(rng, group))
                for _ in range(25):  # Another pause may hold them for longer.
                    if self.queue.get_job(early).started_at or self.is_over.wait(0.02):
                        break
                self.queue.pause(group=group, hold=HOLD)
                from_time = time.time()
                time.sleep(0.15)
                self._signal(rng, [(early, "approval"), (early, "reminder")])
                self._signal(rng, self.cluster.sql(AWAITED))
                steps.pauses.append(check.PauseWindow(None, group, set(), from_time, time.time()))
            self._insist(self.queue.resume, group=group, hold=HOLD)

    def _add_stepped(self, rng, group):
        options = {"group": group, "priority": -1, "backoff": 0.05, "max_stalls": 100}
        plans = [
            {"steps": longest, "failures": rng.random() < 0.5}
            for longest in (0, 0, 0, 0, 0.2, 0.5, 1)
        ]
        plans[0]["slow step"] = 0.5
        added = self.queue.add_bulk([NewJob(rng.choice(NAMES), plan, **options) for plan in plans])
        ids = [job.id for job in added]
        self.record.added.update(ids)
        self.record.steps.added.update(ids)
        return ids

    def _signal(self, rng, waits):
        def send(job_id, name, data):
            reply = self.queue.signal(job_id, name, data)
            self.record.steps.sent[job_id, name].append((data, reply))

        for job_id, name in waits + waits[::2]:
            self._insist(send, job_id, name, rng.random())

    def _pause_and_resume(self, of_groups):
        """One thread pauses names and the queue, and another pauses groups that are at work."""
        rng, console = random.Random(f"{self.seed} pauser {of_groups}"), None
        windows = self.record.group_pauses if of_groups else self.record.pauses
        while not self.is_over.wait(rng.uniform(0.02, 0.2)):
            name, group = rng.choice([*NAMES, *[None] * (9 if of_groups else 1)]), None
            try:
                if console is None or console.closed:
                    console = psycopg.connect(
                        self.cluster.url, autocommit=True, target_session_attrs="primary"
                    )
                if of_groups:
                    [group] = rng.choice(console.execute(BUSY_GROUPS).fetchall() or [["nobody"]])
                if rng.random() < 0.5:
                    self.queue.pause(name, group=group, hold=HOLD)
                elif of_groups:
                    console.execute(PAUSE_GROUP, [name or "__all__", HOLD, group])
                else:
                    console.execute(PAUSE_NAME, [name or "__all__", HOLD])
                active = {(job_id, at.timestamp()) for job_id, at in console.execute(ACTIVE)}
                from_time = time.time()
                time.sleep(rng.choices([0.1 if of_groups else 0.02, 1], [95, 5])[0])
                windows.append(check.PauseWindow(name, group, active, from_time, time.time()))
                console.execute(RETRY)
            except (DatabaseError, psycopg.Error):
                pass
            self._insist(self.queue.resume, name, group=group, hold=HOLD)
        if console is not None:
            console.close()

    def _change_limits(self):
        rng, queue, record = random.Random(f"{self.seed} limits"), self.queue, self.record

        def change(set_limit, settings, subject, choices):
            concurrency, asked_at = rng.choice(choices), time.time()
            self._insist(set_limit, subject, concurrency=concurrency)
            settings[subject].append(check.Setting(concurrency, check.Call(asked_at, time.time())))

        while not self.is_over.is_set():
            change(queue.set_limit, record.name_limits, NAMES[-1], self.name_limits)
            change(queue.set_group_limit, record.group_limits, None, [None, 1, 2, 2, 4])
            tenant = f"tenant-{len(record.added) // 300 + rng.randrange(10)}"
            change(queue.set_group_limit, record.group_limits, tenant, [None, 1, 3, 8])
            self.is_over.wait(rng.uniform(0.1, 1))
        change(queue.set_limit, record.name_limits, NAMES[-1], [None])

    def _insist(self, function, *arguments, **options):
        def has_worked():
            with suppress(DatabaseError):
                function(*arguments, **options)
                return True

        wait_for(has_worked, 600, 0.05)

    def _cut(self, slot, begin, end):
        """For less than the lease or for more, at random. Only the longer may repeat a job."""
        is_long, began = self.random.random() < 0.5, time.time()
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
        """One worker loses the reply to a claim, and the others a reply about steps."""
        for other in range(WORKERS):
            self._lose_reply(other, b"sleep" if other == slot else b'"busy"')

    def _lose_reply(self, slot, reply):
        for proxy in self.routes[slot][1]:
            proxy.lose_reply(reply)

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
            self.cluster.sql(RETRY)
            self._signal(self.random, self.cluster.sql(AWAITED))
            return self.cluster.sql(UNFINISHED)[0][0]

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
            for row in self.cluster.sql("select id, state, result, group_name from conveyor.jobs")
        }
        record = self.record
        record.read_workers(self.folder)
        sql = self.cluster.sql
        charges, children = (
            [row[0] for row in sql(query)] for query in ("table charges", CHILDREN)
        )
        violations = check.violations(record, stored) | check_steps.violations(
            record, check_steps.Stored(sql(STEPS), charges, children)
        )
        if open_now > MAX_CONNECTIONS:
            violations["leaked connections"] = [open_now]
        samples = max(record.resources.values(), key=len)
        figures = {
            "jobs": len(record.added),
            "pauses": len(record.pauses),
            "pauses of groups": len(record.group_pauses),
            "ordered jobs": sum(map(len, record.ordered.values())),
            "changes of limits": sum(
                map(len, [*record.name_limits.values(), *record.group_limits.values()])
            ),
            "jobs with steps": len(record.steps.added),
            "their runs that a fault cut": sum(
                record.was_cut(run, before=record.ends.get((job_id, run.claimed_at), time.time()))
                for job_id in record.steps.added
                for run in record.runs[job_id]
            ),
            "signals": dict(
                Counter(str(r) for sends in record.steps.sent.values() for _, r in sends)
            ),
            "steps repeated before they were stored": sum(
                len(runs) - 1 for runs in record.steps.ran.values()
            ),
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
