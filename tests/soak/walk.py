"""A random walk that does each step to both the database and the model, and compares the two.

A step is only a seed, so a walk that fails can be shortened by leaving steps out. Workers are paced by
the real `Pacing`, on a clock of the walk's own. Nothing sweeps, so a job that loses its ticket stays lost.
"""

import random
from collections import Counter
from operator import itemgetter

from conveyor_pg import NewJob
from conveyor_pg._ops import claim as claiming
from conveyor_pg._ops import workers as leasing
from conveyor_pg.worker.pacing import Pacing
from tests.soak.model import ALL, Job, Model, Pause

QUEUES, NAMES, GROUPS = ["q"] * 6 + ["r"], ["a", "b", "c"], ["x", "y", "z"]
PUT_BACK = "select group_name from conveyor.tickets where turn > date_part('epoch', now())"
LEASES = {
    worker: leasing.Lease(worker, [leasing.ServedQueue(queue, names)], "host", 1, 9, 3600)
    for worker, queue, names in [
        ("all", "q", None),
        ("some", "q", ["a", "c"]),
        ("other", "r", None),
    ]
}
WORKERS = ["all"] * 4 + ["some"] * 2 + ["other"]
USUAL_STEPS = ["add", "claim", "report"]
RARE_STEPS = [["pause", "resume"], ["limit"], ["limit_group"], ["change_by_hand"], ["lose_worker"]]
UNSTARTED = ("waiting", "delayed")
ACTIONS = {
    "waiting": ["cancel", "remove", "change_priority"],
    "delayed": ["cancel", "remove", "change_priority", "promote"],
    "active": ["cancel"],
    "completed": ["remove"],
    "failed": ["retry", "retry", "remove"],
    "cancelled": ["retry", "retry", "remove"],
}
RESET = """delete from conveyor.jobs; delete from paused_job_names; delete from conveyor.paused_groups;
           delete from conveyor.limits; delete from conveyor.group_limits; delete from conveyor.tickets;
           delete from conveyor.group_checks; delete from conveyor.ungrouped_turns;
           delete from conveyor.throttled_names; delete from conveyor.limit_waiters"""
TABLES = """select
  (select json_agg(json_build_array(id, state, priority, attempt, stalls) order by id) from conveyor.jobs),
  (select json_agg(json_build_array(queue_name, job_name, hold, group_name)) from conveyor.paused_groups),
  (select json_agg(t) from conveyor.tickets t), (select json_agg(c) from conveyor.group_checks c),
  (select coalesce(sum(held), 0) from conveyor.backlog)"""


class Broken(AssertionError):
    """Its first argument names the rule."""


def require(condition, rule, *details):
    if not condition:
        raise Broken(rule, *details)


def has_ticket(job, tickets):
    """An unordered lane needs a ticket only for its first job, which leads to the rest."""
    lane_of = itemgetter("queue_name", "group_name", "name", "ordered")
    own = [t for t in tickets if lane_of(t) == (job.queue, job.group, job.name, job.ordered)]
    if job.ordered:
        return any(t["priority"] == job.priority for t in own)
    return any((t["priority"], t["first_id"]) <= (job.priority, job.id) for t in own)


class Walk:
    def __init__(self, app, sql, seed):
        """Each walk leaves some features out, so that the rest meet more often."""
        self.app, self.sql, self.run = app, sql, app.store._database.run
        rng = random.Random(seed)
        self.steps = [rng.getrandbits(32) for _ in range(50)]
        self.weights = {step: rng.choice([2, 5]) for step in USUAL_STEPS} | {
            step: weight
            for steps in RARE_STEPS
            if (weight := rng.choice([0, 1, 3]))
            for step in steps
        }
        self.groups = rng.choice([[None], [None, "x"], ["x", "y"], GROUPS, *[[None, *GROUPS]] * 2])
        self.priorities = rng.choice([[0], [-1, 0, 0, 1]])
        self.share_ordered = rng.choice([0, 0.3, 0.9])

    def take(self):
        self.sql(RESET)
        self.run(leasing.renew_leases(list(LEASES.values())))
        self.model, self.claims, self.log, self.now = Model(), [], [], 0.0
        self.pacings = {worker: Pacing(poll_interval=60) for worker in LEASES}
        for step in self.steps:
            rng = random.Random(step)
            getattr(self, rng.choices(list(self.weights), list(self.weights.values()))[0])(rng)
            self.compare_tables()
        self.finish()

    def broken_rule(self):
        try:
            self.take()
        except Broken as error:
            return error
        return None

    def explain(self, error):
        """Leaves out each step that the failure does not need, and lists what is left."""
        log = self.log
        for step in self.steps[::-1] * 2:
            before, self.steps = self.steps, [other for other in self.steps if other != step]
            if self.steps != before and (again := self.broken_rule()):
                error, log = again, self.log
            else:
                self.steps = before
        return "\n".join([*(" ".join(map(str, line)) for line in log), f"broken: {error}"])

    def add(self, rng):
        news, queue = [], rng.choice(QUEUES)
        for group in rng.choices(self.groups, k=rng.choice([1, 2, 4, 12])):
            ordered = group is not None and rng.random() < self.share_ordered
            new = NewJob(
                rng.choice(NAMES), priority=rng.choice(self.priorities), group=group, ordered=ordered,
                skip_failed=(skips := ordered and rng.random() < 0.3),
                delay=3600 * (rng.random() < 0.03), max_attempts=2, max_stalls=2,
            )  # fmt: skip
            news.append((new, skips))
        added = self.app.queue(queue).add_bulk([new for new, _ in news])
        for j, (_, skips) in zip(added, news, strict=True):
            job = Job(j.id, queue, j.name, j.priority, j.group, j.ordered, skips, j.state)
            self.model.jobs[job.id] = job
            self.log.append(("add", repr(job)))

    def pause(self, rng):
        group = rng.choice([*self.groups, None])
        names = [*NAMES, ALL, ALL, ALL] if group else [*NAMES, *NAMES, ALL]
        queue, hold = rng.choice([*QUEUES, ALL, ALL]), rng.choice(["default", "deploy"])
        pause = Pause(queue, rng.choice(names), hold, group or ALL)
        self.log.append(("pause", pause))
        if rng.random() < 0.5:
            self.app.store.pause_job_name(queue, pause.name, group=group, hold=hold)
        elif group:
            columns = "queue_name, job_name, hold, group_name"
            self.sql(
                f"insert into conveyor.paused_groups ({columns}) values (%s, %s, %s, %s)", *pause
            )
        else:
            self.sql("insert into paused_job_names values (%s, %s, %s)", *pause[:3])
        self.model.pauses.add(pause)

    def resume(self, rng):
        if not self.model.pauses:
            return
        chosen, force = rng.choice(sorted(self.model.pauses)), rng.random() < 0.5
        self.log.append(("resume", chosen, f"{force=}"))
        lifted = {p for p in self.model.pauses if p._replace(hold=chosen.hold) == chosen}
        lifted = lifted if force else {chosen}
        group = None if chosen.group == ALL else chosen.group
        resumed = self.app.store.resume_job_name(
            chosen.queue, chosen.name, group=group, hold=chosen.hold, force=force
        )
        require(len(resumed.lifted) == len(lifted), "a resume lifts what it names", resumed)
        self.model.pauses -= lifted

    def limit(self, rng):
        self._set_limit(rng, "set_limit", self.model.limits, rng.choice([*NAMES, "a", "a", ALL]))

    def limit_group(self, rng):
        group = rng.choice([*self.groups, ALL]) or ALL
        self._set_limit(rng, "set_group_limit", self.model.group_limits, group)

    def _set_limit(self, rng, method, limits, subject):
        queue, concurrency = rng.choice(QUEUES), rng.choice([None, 1, 1, 2, 4])
        self.log.append((method, queue, subject, concurrency))
        setter = getattr(self.app.queue(queue), method)
        setter(None if subject == ALL else subject, concurrency=concurrency)
        limits[queue, subject] = concurrency
        if concurrency is None:
            del limits[queue, subject]

    def change_by_hand(self, rng):
        """It favours the jobs that others may be waiting for."""
        jobs = self.model.among(rng.choice(QUEUES), *ACTIONS)
        heads = [
            j for j in jobs if j.ordered and j.state in UNSTARTED and j is self.model.head_of(j)
        ]
        failed = [job for job in jobs if job.state in ("failed", "cancelled")]
        if not jobs:
            return
        job = rng.choice(rng.choice([jobs, heads, failed]) or jobs)
        action = rng.choice(ACTIONS[job.state])
        arguments = [rng.randint(-1, 1)] if action == "change_priority" else []
        self.log.append((action, job.id, *arguments))
        assert getattr(self.app.queue(job.queue), action)(job.id, *arguments)
        match action:
            case "retry":
                job.attempt, job.stalls, job.is_cancel_requested = 0, 0, False
                self.model.move(job, "waiting")
            case "promote":
                self.model.move(job, "waiting")
            case "cancel" if job.state == "active":
                job.is_cancel_requested = True
            case "cancel":
                self.model.move(job, "cancelled")
            case "remove":
                self.model.move(job, "removed")
            case "change_priority":
                [job.priority] = arguments

    def lose_worker(self, rng):
        lease = LEASES[worker := rng.choice(WORKERS)]
        self.log.append(("lose and rescue", worker))
        self.run(leasing.retire_worker(lease))
        self.run(leasing.rescue_jobs(lease.queue_name, observed=0))
        self.run(leasing.renew_leases([lease]))
        for job in self._running_on(worker):
            job.stalls += 1
            job.attempt -= job.stalls < 2
            self.model.end_attempt(job, "waiting" if job.stalls < 2 else "failed")
        if rng.random() < 0.5:  # It was killed, and not only frozen.
            self.pacings[worker] = Pacing(poll_interval=60)

    def _running_on(self, worker):
        running = self.model.among(LEASES[worker].queue_name, "active")
        return [job for job in running if job.owner[0] == worker]

    def report(self, rng):
        """Any claim ever made may report, however stale, and more than once."""
        worker = rng.choice(WORKERS)
        live = [(job.id, job.owner[1]) for job in self._running_on(worker)]
        ever = [(claim.id, claim.claim) for owner, claim in self.claims if owner == worker]
        claims = ever if rng.random() < 0.2 else live
        outcomes = []
        for job_id, claim in dict(rng.sample(claims, min(len(claims), rng.randint(1, 4)))).items():
            state = rng.choices(["completed", "delayed", "failed", "waiting"], [6, 2, 2, 1])[0]
            error = {"type": "E", "message": ""} if state in ("delayed", "failed") else None
            delay = rng.choice([0, 0, 3600]) if state == "delayed" else None
            outcomes.append(claiming.Outcome(job_id, claim, state, error=error, delay=delay))
        self.work(worker, outcomes, rng.choice([0, 1, len(outcomes)]))

    def claim(self, rng):
        """Several claims in a row, in which no group may go twice before another has gone once."""
        worker, is_from_head = rng.choice(WORKERS), rng.random() < 0.7
        if is_from_head:
            self.pacings[worker].drop_cursor()
        # If its first lane goes to another worker or is paused, a group waits for its other tickets.
        turns, put_back = Counter(), {group for (group,) in self.sql(PUT_BACK)}
        for slots in rng.choice([[1], [2], [8], [1] * 3, [1] * 6, [2, 3], [1, 5]]):
            started = self.work(worker, [], slots)
            turns.update((job.priority, job.group) for job in started)
            for job in self._startable(worker) if is_from_head else []:
                most = max((n for (rank, _), n in turns.items() if rank == job.priority), default=0)
                is_fair = turns[job.priority, job.group] or most < 2 or job.group in put_back
                require(is_fair, "groups take turns", job, turns)

    def _startable(self, worker):
        lease = LEASES[worker]
        return self.model.startable(lease.queue_name, lease.queues[0].job_names)

    def work(self, worker, outcomes, slots):
        """Fetches until the slots are full or the worker would sleep. Returns the jobs that started."""
        pacing, lease, started = self.pacings[worker], LEASES[worker], []
        for _ in range(30):
            free, cursor = slots - len(started), pacing.before_fetch(self.now)
            # A claim with a cursor leaves the groups that a change has freed to the next from the head.
            is_informed = cursor is None or not self.sql("select from conveyor.group_checks")
            fetched = self.run(
                claiming.fetch_next_jobs(lease, outcomes, free, cursor, turns=pacing.turns)
            )
            self.log.append((
                "fetch", worker, [(o.id, o.claim, o.state, o.delay) for o in outcomes], f"{free=}",
                f"cursor={cursor and cursor.id} got", [claim.id for claim in fetched.claims or []],
            ))  # fmt: skip
            self._settle(worker, outcomes)
            require(len(fetched.claims or []) <= free, "a claim fills only free slots")
            started += self._start(worker, fetched.claims or [], cursor, is_informed)
            outcomes, rest = [], pacing.after_fetch(self.now, free, fetched)
            if len(started) == slots:
                return started
            if rest.wants_notify and rest.until - self.now > 0.01:
                left = self._startable(worker)
                is_sharing = self._shares_a_limit(worker) and fetched.throttled_for is not None
                require(not left or is_sharing, "no job is stranded", left[:1])
                return started
            self.now = rest.until
        raise Broken("a worker comes to rest")

    def _shares_a_limit(self, worker):
        """A worker for some names leaves room under the queue's limit for the others."""
        return (
            LEASES[worker].queues[0].job_names
            and (LEASES[worker].queue_name, ALL) in self.model.limits
        )

    def _settle(self, worker, outcomes):
        for outcome in outcomes:
            job = self.model.jobs.get(outcome.id)
            if job and (job.state, job.owner) == ("active", (worker, outcome.claim)):
                job.attempt -= outcome.state == "waiting"
                self.model.end_attempt(job, "waiting" if outcome.delay == 0 else outcome.state)

    def _start(self, worker, claims, cursor, is_informed):
        started = []
        for claim in claims:
            job, startable = self.model.jobs[claim.id], self._startable(worker)
            obstacle = self.model.obstacle(job) or "its name"
            require(job in startable, f"no job starts against {obstacle}", job)
            best = startable[0]
            require(
                job.priority == best.priority or not is_informed, "priority is first", job, best
            )
            job.state, job.attempt, job.owner = "active", job.attempt + 1, (worker, claim.claim)
            self.claims.append((worker, claim))
            started.append(job)
        for job in [] if cursor else started:  # A cursor may reorder equals, and nothing else.
            job.state, rank = "waiting", (job.priority, job.group)
            first = next(j for j in self._startable(worker) if (j.priority, j.group) == rank)
            require(job is first, "a group's oldest job is first", job, first)
            job.state = "active"
        return started

    def finish(self):
        """Completes all that can start, which shows up any job that has been stranded on the way."""
        for worker in LEASES:
            self._complete_all(worker, slots=0)
        for worker in ("all", "other"):
            while self._complete_all(worker, slots=100):
                pass
        self.compare_tables()

    def _complete_all(self, worker, slots):
        done = [claiming.Outcome(j.id, j.owner[1], "completed") for j in self._running_on(worker)]
        return self.work(worker, done, slots)

    def compare_tables(self):
        [(jobs, pauses, tickets, checks, held)] = self.sql(TABLES)
        model = self.model
        expected = [[j.id, j.state, j.priority, j.attempt, j.stalls] for j in model.jobs.values()]
        require((jobs or []) == expected, "the jobs match", jobs, expected)
        expected = sorted(list(pause) for pause in model.pauses if pause.group != ALL)
        require(sorted(pauses or []) == expected, "the groups' pauses match", pauses, expected)
        require(held == model.count_held(), "the backlog counts held jobs", held)
        # This catches a stranded job at once, before a later step can happen to free it.
        checked = {(check["queue_name"], check["group_name"]) for check in checks or []}
        for job in model.startable("q", None):
            is_known = job.group is None or (job.queue, job.group) in checked
            require(is_known or has_ticket(job, tickets or []), "no job is stranded", job)
