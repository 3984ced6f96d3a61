"""Drives one soak. The seed fixes the faults and their order; timing is up to the machine."""

import random
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg

from conveyor_pg import DatabaseError, NewJob, Queue, Store
from tests.cluster import TERMINATE, Cluster
from tests.soak import check, check_steps
from tests.soak.producer import NAMES, NewProducer
from tests.support import CLI, ROOT, environment, kill, wait_for

WORKERS_IN_PROCESS = (2, 1, 2)
WORKERS = len(WORKERS_IN_PROCESS)
PRODUCERS = 2
MAX_CONNECTIONS = 3 * WORKERS + 2 * sum(WORKERS_IN_PROCESS)
FAULTS = ["kill", "freeze", "partition", "lose_reply", "terminate", "restart", "crash", "fail_over"]
ACTIVE = "select id, started_at from conveyor.jobs where state = 'active'"
RENEWED_SINCE = "select pid from conveyor.worker_leases where seen_at > to_timestamp(%s)"
HOLD = "soak"  # A resume under the default hold could skip a failed ordered job.
PAUSE_NAME = "insert into paused_job_names values (%s, %s, %s)"
PAUSE_GROUP = """insert into conveyor.paused_groups (queue_name, job_name, hold, group_name)
                 values (%s, %s, %s, %s)"""
BUSY_GROUPS = """select queue_name, group_name from conveyor.jobs
                 where state = 'active' and group_name like 'tenant%' order by id desc"""
RETRY = """select conveyor.restart_jobs(array(
             select id from conveyor.jobs where state = 'failed' and data ? 'doomed'))"""
# With no ticket, check or open breaker, a waiting job with a group is stranded, and will never end.
UNFINISHED = """select count(*) from conveyor.jobs
                where state not in ('completed', 'cancelled') and (
                  state <> 'waiting' or group_name is null
                  or exists (table conveyor.tickets) or exists (table conveyor.group_checks)
                  or exists (select from conveyor.paused_groups where hold = 'breaker'))"""
STORED = "select id, state, result, group_name, date_part('epoch', finished_at) from conveyor.jobs"
OPENINGS = (
    "select count(*) from conveyor.pause_history where hold = 'breaker' and action = 'paused'"
)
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
    producer_class = NewProducer
    lease = 6
    patience = 40  # seconds in which no job ends, after which none will

    def __init__(self, seed, jobs, faults):
        """`faults` is a list of names."""
        self.seed, self.jobs, self.faults = seed, jobs, faults
        self.random = random.Random(seed)
        self.record, self.done = check.Record(), Counter()
        self.is_over, self.has_new_features, self.tasks = threading.Event(), False, []

    def run(self):
        with ExitStack() as self.cleanup:
            self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.cluster = self.cleanup.enter_context(Cluster())
            self._prepare_database()
            self.store = self.cleanup.enter_context(Store(self.cluster.url))
            self.queues = {name: Queue(name, store=self.store) for name in ("soak", "side")}
            self.queue = self.queues[check.MAIN_QUEUE]
            self.routes = [self.cluster.proxied() for _ in range(WORKERS)]
            self.workers = [self._spawn_worker(slot) for slot in range(WORKERS)]
            for slot in range(WORKERS):
                self._wait_for_start(slot)
            self._make_trouble()
            self.queue.remove_schedule("alpha")
            return self._judge()

    def quota(self):
        """How many jobs are due by now. They are spread over the faults."""
        return self.jobs * (self.done.total() + 1) / max(len(self.faults), 1)

    def is_behind(self):
        return len(self.record.added) < self.quota()

    def _prepare_database(self):
        self.cluster.sql(NO_SWEEP)
        self.cluster.sql("create table charges (job_id bigint)")

    def _worker_command(self, module):
        return [*CLI, "worker", f"tests.soak.{module}:worker", "--log-level", "ERROR"]

    def _environment(self, url, **more):
        settings = {"SOAK_FOLDER": str(self.folder), "SOAK_LEASE": str(self.lease)}
        return environment(url, SOAK_DIRECT_URL=self.cluster.url, **settings, **more)

    def _spawn_worker(self, slot):
        env = self._environment(self.routes[slot][0], SOAK_SLOT=str(slot))
        process = subprocess.Popen(self._worker_command("worker"), cwd=ROOT, env=env)
        self.cleanup.callback(kill, process)
        return process

    def _workers_in(self, slot):
        return WORKERS_IN_PROCESS[slot]

    def _wait_for_start(self, slot):
        """For every worker of the process, since it exits if a fault keeps one from starting."""
        live, pid = "select 1 from conveyor.workers where pid = %s", self.workers[slot].pid
        wait_for(lambda: len(self.cluster.sql(live, pid)) == self._workers_in(slot), 60, 0.1)

    def _start_worker(self, slot):
        self.workers[slot] = self._spawn_worker(slot)
        self._wait_for_start(slot)

    def _in_background(self, function, *arguments):
        self.tasks.append(self.threads.submit(function, *arguments))

    def _make_trouble(self):
        with ThreadPoolExecutor(8) as self.threads:
            try:
                self._in_background(self._pause_and_resume, False)
                self._follow_plan()
                wait_for(lambda: len(self.record.added) >= self.jobs, 3600, 0.1)
            finally:
                self.is_over.set()
        for task in self.tasks:
            task.result()

    def _follow_plan(self):
        self._start_new_features()
        for fault in self.faults:
            self._cause(fault)

    def _start_new_features(self):
        for queue in self.queues.values():
            settings = {"cooldown": 0.2, "ramp": None, "per_group": queue is self.queue}
            self._insist(queue.set_breaker, "delta", 3, **settings)
        self.has_new_features = True
        for number in range(PRODUCERS):
            producer = self.producer_class(self, f"{self.seed} producer {number}")
            self._in_background(producer.run, self.is_over)
        self._in_background(self._pause_and_resume, True)
        self._in_background(self._change_limits)
        self._in_background(self._drive_steps)

    def _cause(self, fault):
        time.sleep(self.random.uniform(0.2, 1))
        getattr(self, fault)(self._aim(self.random.randrange(WORKERS)))
        self.done[fault] += 1

    def _aim(self, slot):
        """Prefers a worker that is running a job with steps, as those jobs are few."""
        with suppress(psycopg.Error):
            busy = {pid for (pid,) in self.cluster.sql(TAKING_STEPS)}
            turns = [(slot + turn) % WORKERS for turn in range(WORKERS)]
            return next((each for each in turns if self.workers[each].pid in busy), slot)
        return slot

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
                window = check.PauseWindow("soak", None, group, set(), from_time, time.time())
                steps.pauses.append(window)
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
        """One thread pauses names and queues, and another pauses groups that are at work."""
        rng = random.Random(f"{self.seed} pauser {of_groups}")
        while not self.is_over.wait(rng.uniform(0.02, 0.2)):
            with suppress(psycopg.Error), self._console() as console:
                while not self.is_over.wait(rng.uniform(0.02, 0.2)):
                    self._pause_once(rng, console, of_groups)

    def _console(self):
        return psycopg.connect(self.cluster.url, autocommit=True, target_session_attrs="primary")

    def _pause_once(self, rng, console, of_groups):
        """Until the upgrade is over it uses only SQL, as this release's client needs its own schema."""
        queue, group = rng.choices(["soak", "side"], [4, self.has_new_features])[0], None
        name = rng.choice([*NAMES, *[None] * (9 if of_groups else 1)])
        if of_groups:
            queue, group = rng.choice(
                console.execute(BUSY_GROUPS).fetchall() or [[queue, "nobody"]]
            )
        windows = self.record.group_pauses if of_groups else self.record.pauses
        try:
            if self.has_new_features and rng.random() < 0.5:
                self.queues[queue].pause(name, group=group, hold=HOLD)
            elif of_groups:
                console.execute(PAUSE_GROUP, [queue, name or "__all__", HOLD, group])
            else:
                console.execute(PAUSE_NAME, [queue, name or "__all__", HOLD])
            active = {(job_id, at.timestamp()) for job_id, at in console.execute(ACTIVE)}
            from_time = time.time()
            time.sleep(rng.choices([0.1 if of_groups else 0.02, 1], [95, 5])[0])
            windows.append(check.PauseWindow(queue, name, group, active, from_time, time.time()))
            console.execute(RETRY)
        except DatabaseError:
            pass
        finally:
            if self.has_new_features:
                self._insist(self.queues[queue].resume, name, group=group, hold=HOLD)
            else:
                self._insist(self.cluster.sql, "delete from paused_job_names where hold = %s", HOLD)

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
            with suppress(DatabaseError, psycopg.OperationalError):
                function(*arguments, **options)
                return True

        wait_for(has_worked, 600, 0.05)

    def _cut(self, slot, begin, end):
        """For less than the lease or for more, at random. Only the longer may repeat a job."""
        is_long, began = self.random.random() < 0.5, time.time()
        begin()
        time.sleep(self.lease + 1.5 if is_long else 0.5)
        end()
        return check.Cut(self.workers[slot].pid, began, time.time()), is_long

    def kill(self, slot):
        slot = slot or 1  # the first worker lives throughout, so that a leak would show
        began = time.time()
        kill(self.workers[slot])
        self.record.cuts.append(check.Cut(self.workers[slot].pid, began, time.time()))
        self._start_worker(slot)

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
        with self._outage():
            self.cluster.primary.stop()
            self.cluster.primary.start()

    def crash(self, slot):
        with self._outage():
            self.cluster.primary.stop(crash=True)
            time.sleep(self.random.choice([0, self.lease + 1]))
            self.cluster.primary.start()

    def fail_over(self, slot):
        with self._outage():
            self.cluster.fail_over()

    @contextmanager
    def _outage(self):
        """An outage explains no repeat, except on a worker that is slow to reconnect after it.

        A worker has half of its lease for that. We allow a quarter, as we are late to start the clock.
        """
        began = time.time()
        yield
        ended = time.time()

        def missing():
            renewed = {pid for (pid,) in self.cluster.sql(RENEWED_SINCE, ended)}
            return {worker.pid for worker in self.workers} - renewed

        late = set()
        while absent := missing():
            assert all(worker.poll() is None for worker in self.workers), "a worker has exited"
            assert time.time() < ended + 60, f"the workers {absent} never reconnected"
            time.sleep(0.1)
            late |= absent if time.time() > ended + self.lease / 4 else set()
        self.record.cuts += [check.Cut(pid, began, time.time()) for pid in late]

    def _judge(self):
        def unfinished():
            self.cluster.sql(RETRY)
            self._signal(self.random, self.cluster.sql(AWAITED))
            return self.cluster.sql(UNFINISHED)[0][0]

        # Until all is done, or nothing has moved for long enough for any rescue.
        left, since = None, time.monotonic()
        while (now := unfinished()) and time.monotonic() < since + self.patience:
            left, since = now, since if now == left else time.monotonic()
            time.sleep(0.2)
        self.store.close()
        connections = "select count(*) from pg_stat_activity where application_name = 'conveyor-pg'"
        with suppress(AssertionError):
            wait_for(lambda: self.cluster.sql(connections)[0][0] <= MAX_CONNECTIONS, 15, 0.2)
        [(open_now,)] = self.cluster.sql(connections)
        stored = {job_id: check.Stored(*rest) for job_id, *rest in self.cluster.sql(STORED)}
        record = self.record
        record.read_all(self.folder)
        sql = self.cluster.sql
        charges, children = (
            [row[0] for row in sql(query)] for query in ("table charges", CHILDREN)
        )
        violations = check.violations(record, stored) | check_steps.violations(
            record, check_steps.Stored(sql(STEPS), charges, children)
        )
        if open_now > MAX_CONNECTIONS:
            violations["leaked connections"] = [open_now]
        return self._count() | {"connections at the end": open_now}, violations

    def _count(self):
        record = self.record
        samples = max(record.resources.values(), key=len)
        return {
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
            "jobs that could expire": len(record.expiring),
            "batches of several jobs": sum(len(ids) > 1 for ids, _ in record.batches),
            "children that crashed": record.crashes,
            "openings of breakers": self.cluster.sql(OPENINGS)[0][0],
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
        }


def shuffled_faults(seed, count):
    """Every kind, as evenly as the count allows."""
    faults = (FAULTS * count)[:count]
    random.Random(seed).shuffle(faults)
    return faults
