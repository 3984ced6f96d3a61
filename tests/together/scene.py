"""Twelve jobs and one worker, which features change. A child process imports this, so it stays light.

The worker runs until nothing more can start. Then each feature that holds jobs back lets go of them
in turn, and the worker runs again. The handler keeps a record in a file, outside the queue.
"""

import json
import os
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from conveyor_pg import NewJob, Queue, Worker

NAME = "work"  # of every job


@dataclass
class Plan:
    """A job that is to be added. Its data is its label and whatever a feature tells the handler."""

    label: int | str
    queue: Queue
    options: dict = field(default_factory=dict)
    data: dict = field(default_factory=dict)
    children: list = field(default_factory=list)
    must_run: bool = True

    def new_job(self):
        place = {"queue_name": self.queue.name, "children": [c.new_job() for c in self.children]}
        return NewJob(NAME, {"label": self.label, **self.data}, **place, **self.options)


class Run(NamedTuple):
    """One start of one job, as its handler saw it."""

    label: int | str
    queue: str
    group: str | None
    run_at: float
    started_at: float
    child_results: list
    pid: int
    holds: list
    """The features that had yet to let go."""


class Handler:
    def __init__(self, path, features, holds):
        self._path, self._features, self.holds = path, features, holds

    def note(self, kind, value):
        with self._path.open("a") as file:
            print(json.dumps([kind, value]), file=file)

    def one(self, job):
        self.note("call", [self._describe(job)])
        return self._work(job)

    def many(self, jobs):
        self.note("call", [self._describe(job) for job in jobs])
        return [self._result_or_error(job) for job in jobs]

    def _work(self, job):
        for feature in self._features:
            feature.in_handler(self, job)
        return job.data["label"]

    def _result_or_error(self, job):
        try:
            return self._work(job)
        except Exception as error:
            return error

    def _describe(self, job):
        times = job.run_at.timestamp(), job.started_at.timestamp()
        results = [child.result for child in job.children]
        label = job.data["label"]
        return Run(label, job.queue_name, job.group, *times, results, os.getpid(), self.holds)


class Scene:
    def __init__(self, store, folder):
        self.store, self._path = store, folder / "record.jsonl"
        self._path.touch()
        self.queues = [self.new_queue()]
        self.plans = [Plan(label, self.queues[0]) for label in range(12)]
        self.groups = [None]
        """Pauses, limits and breakers are for each of these groups, or for none."""
        self.served = [self.queues[0].name]
        self.choose_handler = lambda handler: handler.one
        self.worker_options = {}

    def new_queue(self):
        return Queue(secrets.token_hex(8), store=self.store)

    def add(self, plan):
        if plan.children:
            self.store.add_flow(plan.new_job())
        else:
            new = plan.new_job()
            plan.queue.add(new.name, new.data, **new.options)

    def play(self, features, ignoring=None):
        """The feature that is ignored sets its stage, but is not used."""
        for feature in features:
            feature.set_stage(self)
            if feature is not ignoring:
                feature.use(self)
        for plan in self.plans:
            self.add(plan)
        holding = [feature for feature in features if feature.let_go]
        self._run_worker(features, holding)
        while holding:
            holding.pop(0).let_go(self)
            self._run_worker(features, holding)

    def _run_worker(self, features, holding):
        for feature in features:
            feature.before_each_run(self)
        handler = Handler(self._path, features, [feature.name for feature in holding])
        worker = Worker(
            self.served, self.choose_handler(handler), store=self.store, **self.worker_options
        )
        if "isolation" in self.worker_options:  # A drain would use no child process.
            worker.run(until_empty=True)
        else:
            worker.drain()

    def targets(self):
        return [(queue, group) for queue in self.queues for group in self.groups]

    def plans_by_group(self):
        """A list for each group of each queue."""
        found = defaultdict(list)
        for plan in self.plans:
            found[plan.queue.name, plan.options.get("group")].append(plan)
        return list(found.values())

    def labels_that_must_run(self):
        return [plan.label for plan in self.plans if plan.must_run]

    def jobs(self):
        return [job for queue in self.queues for job in queue.get_jobs(oldest_first=True)]

    def notes(self, kind):
        lines = map(json.loads, self._path.read_text().splitlines())
        return [value for its_kind, value in lines if its_kind == kind]

    def calls(self):
        return [[Run(*run) for run in call] for call in self.notes("call")]

    def runs(self):
        return [run for call in self.calls() for run in call]

    def runs_held_by(self, feature, queue, group):
        """The starts of one target's jobs before the feature let go."""
        return [
            run
            for run in self.runs()
            if feature.name in run.holds and run.queue == queue.name and group in (None, run.group)
        ]
