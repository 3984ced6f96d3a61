"""Each feature, once: how it changes the add, the worker and the handler, and what it promises."""

import os
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial

import conveyor_pg
from conveyor_pg import NewSchedule, Snooze, Steps
from tests.together.scene import NAME, Plan


class Feature:
    let_go = None
    """A feature that holds jobs back has this method, which lets them go on."""

    @property
    def name(self):
        return type(self).__name__

    def set_stage(self, scene):
        """Arranges for the promise to be broken, unless the feature keeps it."""

    def use(self, scene):
        raise NotImplementedError

    def before_each_run(self, scene):
        """Called before each run of the worker."""

    def in_handler(self, handler, job):
        """Called for each start of each job, perhaps in a child process."""

    def check(self, scene):
        raise NotImplementedError


class Expiry(Feature):
    """The job at the front has expired. The others could expire too, but not for an hour."""

    def set_stage(self, scene):
        scene.plans.insert(0, Plan(-1, scene.queues[0], must_run=False))

    def use(self, scene):
        for plan in scene.plans:
            plan.options["expires"] = "1h" if plan.must_run else "1ms"

    def check(self, scene):
        assert -1 not in [run.label for run in scene.runs()]
        expired = [job for job in scene.jobs() if job.data["label"] == -1]
        assert {(job.state, job.errors[-1].type) for job in expired} == {("cancelled", "Expired")}


class SeveralQueues(Feature):
    """Every other job is in a second queue, which the worker prefers."""

    def set_stage(self, scene):
        scene.queues.append(scene.new_queue())
        for plan in scene.plans[1::2]:
            plan.queue = scene.queues[1]

    def use(self, scene):
        scene.served = [queue.name for queue in reversed(scene.queues)]

    def check(self, scene):
        in_order_of_first_start = list(dict.fromkeys(run.queue for run in scene.runs()))
        assert in_order_of_first_start == [queue.name for queue in reversed(scene.queues)]


class Group(Feature):
    """One tenant adds six jobs before the other adds any, and yet they take turns."""

    def use(self, scene):
        scene.groups = ["early", "late"]
        for plan in scene.plans:
            plan.options["group"] = "early" if plan.label < 6 else "late"

    def check(self, scene):
        calls = scene.calls()
        assert all(len({run.group for run in call}) == 1 for call in calls)
        for queue in scene.queues:
            turns = [call[0].group for call in calls if call[0].queue == queue.name]
            assert set(turns[:2]) == {"early", "late"}


class Pause(Feature):
    def use(self, scene):
        for queue, group in scene.targets():
            queue.pause(NAME, group=group)

    def let_go(self, scene):
        for queue, group in scene.targets():
            queue.resume(NAME, group=group)

    def check(self, scene):
        assert not [run for run in scene.runs() if self.name in run.holds]


class Order(Feature):
    """Half of the jobs are ordered. The first in each line snoozes, and the rest must wait for it."""

    def set_stage(self, scene):
        for plan in scene.plans:
            plan.options.setdefault("group", "line")
        self.lines = []
        for plans in scene.plans_by_group():
            line = [plan for plan in plans if plan.label % 6 < 3 or not plan.must_run]
            next(plan for plan in line if plan.must_run).data["snoozes"] = True
            self.lines.append([plan.label for plan in line])

    def use(self, scene):
        for plan in scene.plans:
            plan.options["ordered"] = any(plan.label in line for line in self.lines)

    def in_handler(self, handler, job):
        if "snoozes" in job.data and self.name in handler.holds:
            raise Snooze("1h")

    def let_go(self, scene):
        for queue in scene.queues:
            for job in queue.get_jobs("delayed"):
                queue.promote(job.id)

    def check(self, scene):
        for line in self.lines:
            started = [run.label for run in scene.runs() if run.label in line]
            assert started == sorted(started)


class Breaker(Feature):
    """Every job fails until the service is back. A canary then finds that out."""

    cooldown = 0.05

    def set_stage(self, scene):
        for plan in scene.plans:
            plan.options["backoff"] = 0

    def use(self, scene):
        for queue in scene.queues:
            queue.set_breaker(NAME, 1, cooldown="1h", ramp=None, per_group=any(scene.groups))

    def in_handler(self, handler, job):
        if self.name in handler.holds:
            raise ConnectionError("the service is down")

    def let_go(self, scene):
        self.opened_at = self._get_openings(scene)
        for queue in scene.queues:
            queue.set_breaker(NAME, cooldown=self.cooldown)
        time.sleep(self.cooldown)

    def check(self, scene):
        for queue, group in scene.targets():
            last_start = scene.runs_held_by(self, queue, group)[-1].started_at
            assert last_start < self.opened_at.get((queue.name, group), 0)
        assert not self._get_openings(scene)

    def _get_openings(self, scene):
        return {
            (queue.name, pause.group): pause.paused_at.timestamp()
            for queue in scene.queues
            for pause in queue.get_pauses()
            if pause.hold == "breaker"
        }


class Limit(Feature):
    """The rate allows a burst of two jobs, and then no more for most of an hour."""

    def use(self, scene):
        self._set_rate(scene, "30/day")

    def let_go(self, scene):
        self._set_rate(scene, None)

    def check(self, scene):
        for queue, group in scene.targets():
            assert 1 <= len(scene.runs_held_by(self, queue, group)) <= 2

    def _set_rate(self, scene, rate):
        for queue, group in scene.targets():
            if group:
                queue.set_group_limit(group, rate=rate)
            else:
                queue.set_limit(NAME, rate=rate)


class Step(Feature):
    """Each job has an effect and then waits for a signal, so its handler runs more than once."""

    is_stored = False

    def use(self, scene):
        self.is_stored = True

    def in_handler(self, handler, job):
        steps, effect = Steps(job), partial(handler.note, "effect", job.data["label"])
        if self.is_stored:
            steps.run("effect", effect)
        else:
            effect()
        assert steps.wait_for("go") == job.id

    def let_go(self, scene):
        for queue in scene.queues:
            for job in queue.get_jobs():
                queue.signal(job.id, "go", job.id)

    def check(self, scene):
        starts = Counter(run.label for run in scene.runs())
        assert max(starts.values()) > 1
        assert Counter(scene.notes("effect")) == dict.fromkeys(starts, 1)


class Flow(Feature):
    """Every third job has a child, in another queue if there is one, and sees its result."""

    def use(self, scene):
        for plan in scene.plans:
            if plan.label % 3 == 0 or not plan.must_run:
                queue = next((q for q in scene.queues if q is not plan.queue), plan.queue)
                backoff = {"backoff": plan.options.get("backoff")}
                plan.children = [Plan(f"child of {plan.label}", queue, backoff)]

    def check(self, scene):
        seen = {(run.label, *run.child_results) for run in scene.runs()}
        assert {each for each in seen if each[0] in (0, 3, 6, 9)} == {
            (label, f"child of {label}") for label in (0, 3, 6, 9)
        }


class Deduplication(Feature):
    """Each unfinished job is added again and again. Other groups and queues use the same keys."""

    def use(self, scene):
        for plans in scene.plans_by_group():
            for number, plan in enumerate(plans):
                plan.options["dedup_key"] = str(number)

    def before_each_run(self, scene):
        unfinished = {job.data["label"] for job in scene.jobs() if not job.finished_at}
        for plan in scene.plans:
            if plan.must_run and plan.label in unfinished:
                scene.add(plan)

    def check(self, scene):
        copies = Counter(job.data["label"] for job in scene.jobs())
        assert {copies[label] for label in scene.labels_that_must_run()} == {1}


class Schedule(Feature):
    """Each job comes from an hourly schedule whose first tick has just passed."""

    def set_stage(self, scene):
        self.ticks = {}

    def use(self, scene):
        scene.add = self._save

    def _save(self, plan):
        key, tick = str(plan.label), datetime.now(UTC) - timedelta(seconds=10)
        schedule = NewSchedule(plan.new_job(), every="1h", start=tick, key=key)
        plan.queue.set_schedules([schedule], name=key)
        self.ticks[plan.label] = tick.timestamp()

    def check(self, scene):
        first_due = {run.label: run.run_at for run in reversed(scene.runs())}
        assert first_due == {label: self.ticks.get(label) for label in scene.labels_that_must_run()}
        assert len(scene.jobs()) == len(scene.plans)


class Batch(Feature):
    def use(self, scene):
        scene.choose_handler = lambda handler: conveyor_pg.Batch(handler.many, size=3)

    def check(self, scene):
        assert max(map(len, scene.calls())) == 3


class Process(Feature):
    def use(self, scene):
        scene.worker_options["isolation"] = "process"

    def check(self, scene):
        assert os.getpid() not in {run.pid for run in scene.runs()}


# A feature builds on what those before it have done to the scene, and lets go after them.
FEATURES = [
    Expiry,
    SeveralQueues,
    Group,
    Pause,
    Order,
    Breaker,
    Limit,
    Step,
    Flow,
    Deduplication,
    Schedule,
    Batch,
    Process,
]
