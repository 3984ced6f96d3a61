"""The promises, checked against what producers, pausers and handlers wrote down for themselves."""

import json
import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import NamedTuple

from tests.soak.check_steps import StepRecord

BATCH_SIZE = 8
LONGEST_CLAIM = 0.5  # seconds from a claim's look at a job's expiry to the start that it records
MAIN_QUEUE = "soak"  # the one that has limits


class Run(NamedTuple):
    claimed_at: float
    began_at: float
    pid: int
    queue: str
    name: str
    group: str | None


class Stored(NamedTuple):
    state: str
    result: float | None
    group: str | None
    finished_at: float | None


class PauseWindow(NamedTuple):
    queue: str
    job_name: str | None
    group: str | None
    active: set  # (id, claimed_at) of the jobs that were active just after the pause committed
    from_time: float
    to_time: float


class Cut(NamedTuple):
    """A worker was killed, frozen or cut off, or lost a child. Only those may make a job run again."""

    pid: int
    from_time: float
    to_time: float


class Call(NamedTuple):
    """A change that took effect at some time between these two."""

    asked_at: float
    confirmed_at: float


class Setting(NamedTuple):
    concurrency: int | None
    call: Call


@dataclass
class Record:
    added: set = field(default_factory=set)
    pauses: list = field(default_factory=list)
    group_pauses: list = field(default_factory=list)
    ordered: dict = field(default_factory=lambda: defaultdict(dict))  # group: {id: its add}
    name_limits: dict = field(default_factory=lambda: defaultdict(list))
    group_limits: dict = field(default_factory=lambda: defaultdict(list))  # None is the default
    cuts: list = field(default_factory=list)
    cancelled: set = field(default_factory=set)
    keyed: dict = field(default_factory=lambda: defaultdict(list))  # key: [(id, when add returned)]
    expiring: dict = field(default_factory=dict)  # id: when it expires
    batches: list = field(default_factory=list)  # (ids, how many kinds of job)
    crashes: int = 0
    early_parents: list = field(default_factory=list)
    ticks: dict = field(default_factory=lambda: defaultdict(set))
    runs: dict = field(default_factory=lambda: defaultdict(list))
    ends: dict = field(default_factory=dict)  # (id, claimed_at): when its handler ended
    planned_failures: set = field(default_factory=set)
    resources: dict = field(default_factory=lambda: defaultdict(list))
    steps: StepRecord = field(default_factory=StepRecord)

    def read(self, path):
        for line in path.read_text().split("\n")[:-1]:
            self.note(*json.loads(line))

    def read_all(self, folder):
        for path in folder.glob("*.jsonl"):
            self.read(path)
        for runs in self.runs.values():
            runs.sort()

    def note(self, *fields):
        match fields:
            case ["added", ids]:
                self.added.update(ids)
            case ["ordered", job_id, line, *times]:
                self.ordered[line][job_id] = Call(*times)
            case ["keyed", job_id, key, added_at]:
                self.keyed[key].append((job_id, added_at))
            case ["expiring", job_id, expires_at]:
                self.expiring[job_id] = expires_at
            case ["cancelled", job_id]:
                self.cancelled.add(job_id)
            case ["run", job_id, *run]:
                self.runs[job_id].append(Run(*run))
            case ["end", job_id, claimed_at, ended_at]:
                self.ends[job_id, claimed_at] = ended_at
            case ["failed", job_id, claimed_at]:
                self.planned_failures.add((job_id, claimed_at))
            case ["batch", *batch]:
                self.batches.append(batch)
            case ["crashed", pid, at]:
                self.cuts.append(Cut(pid, at, at))
                self.crashes += 1
            case ["early parent", job_id]:
                self.early_parents.append(job_id)
            case ["tick", job_id, due_at]:
                self.ticks[due_at].add(job_id)
            case ["step ran", job_id, name, claimed_at, ended_at]:
                self.steps.ran[job_id, name].append((claimed_at, ended_at))
            case ["step returned", job_id, name, value]:
                self.steps.returned[job_id, name].add(value)
            case ["resources", pid, *sample]:
                self.resources[pid].append(sample)
            case _:
                raise ValueError(fields)

    def was_cut(self, run, before):
        return any(
            c.pid == run.pid and run.claimed_at <= c.to_time and c.from_time <= before
            for c in self.cuts
        )

    def spans(self, ids):
        """Each run of these jobs, with when it ended, unless its job may have been rescued by then."""
        return [
            (run, ended_at)
            for job_id in ids
            for run in self.runs.get(job_id, [])
            if (ended_at := self.ends.get((job_id, run.claimed_at)))
            and not self.was_cut(run, before=ended_at)
        ]


def lost(record, stored):
    """`stored` maps each job's id to its `Stored`."""

    def is_accounted_for(job_id, job):
        if job.state == "cancelled":
            return job.finished_at >= record.expiring.get(job_id, math.inf)
        return job.state == "completed" and bool(record.runs.get(job_id))

    return [i for i in record.added if i not in stored or not is_accounted_for(i, stored[i])]


def started_when_expired(record):
    return [
        job_id
        for job_id, expires_at in record.expiring.items()
        if any(run.claimed_at > expires_at + LONGEST_CLAIM for run in record.runs.get(job_id, []))
    ]


def bad_batches(record):
    """A batch is within its size, and its jobs have one queue, name and group."""
    return [ids for ids, kinds in record.batches if len(ids) > BATCH_SIZE or kinds > 1]


def unexplained_repeats(record):
    return [
        job_id
        for job_id, runs in record.runs.items()
        for earlier, later in pairwise(runs)
        if (job_id, earlier.claimed_at) not in record.planned_failures
        and not record.was_cut(earlier, before=later.claimed_at)
    ]


def stale_results(record, stored):
    """A result must come from the job's last claim."""
    return [
        job_id
        for job_id, runs in record.runs.items()
        if (job := stored.get(job_id))
        and job.state == "completed"
        and job.result != runs[-1].claimed_at
    ]


def active_under_a_pause(record, windows):
    """A handler that begins after a pause must be one whose job was already active when it did."""
    windows = sorted(windows, key=lambda window: window.to_time)
    ends = [window.to_time for window in windows]

    def next_window(run):
        first = bisect_right(ends, run.claimed_at)
        return windows[first : first + 1]

    return [
        job_id
        for job_id, runs in record.runs.items()
        for run in runs
        for window in next_window(run)
        if window.queue == run.queue
        and window.job_name in (None, run.name)
        and window.group in (None, run.group)
        and run.began_at > window.from_time
        and (job_id, run.claimed_at) not in window.active
        and not (
            run.claimed_at < window.from_time - 1 and record.was_cut(run, before=window.from_time)
        )
    ]


def crowds(spans):
    """Yields the runs whose handlers are under way, whenever one begins."""
    running = []
    for span in sorted(spans, key=lambda span: span[0].began_at):
        running = [other for other in running if other[1] > span[0].began_at] + [span]
        yield [run for run, _ in running]


def overlapping_ordered(record):
    return [
        group
        for group, jobs in record.ordered.items()
        if any(len(crowd) > 1 for crowd in crowds(record.spans(jobs)))
    ]


def out_of_order(record):
    """No job is claimed before the last claim of one that is sure to have been added before it."""

    def overtakes(later, earlier, adds):
        if adds[earlier] != adds[later] and adds[earlier].confirmed_at > adds[later].asked_at:
            return False
        runs = record.runs.get(earlier)
        last_claim = runs[-1].claimed_at if runs else record.expiring.get(earlier, math.inf)
        return any(run.claimed_at < last_claim for run in record.runs.get(later, []))

    return [
        group
        for group, adds in record.ordered.items()
        if any(overtakes(later, earlier, adds) for earlier, later in combinations(sorted(adds), 2))
    ]


def highest(settings, moment, otherwise=math.inf):
    """The highest limit that may have been in force at a moment."""
    confirmed = bisect_right(settings, moment, key=lambda setting: setting.call.confirmed_at)
    asked = bisect_right(settings, moment, key=lambda setting: setting.call.asked_at)
    return max(
        (settings[count - 1].concurrency if count else None) or otherwise
        for count in range(confirmed, asked + 1)
    )


def over_their_limits(record, subject_of, limit_at):
    """Of the jobs that run together, the last to be claimed must have found room."""
    jobs = defaultdict(list)
    for job_id, runs in record.runs.items():
        if runs and runs[0].queue == MAIN_QUEUE and (subject := subject_of(runs[0])):
            jobs[subject].append(job_id)
    return [
        subject
        for subject, ids in jobs.items()
        if any(
            len(crowd) > limit_at(subject, max(crowd).claimed_at)
            for crowd in crowds(record.spans(ids))
        )
    ]


def names_over_their_limits(record):
    limits = record.name_limits
    return over_their_limits(
        record,
        lambda run: run.name if run.name in limits else None,
        lambda name, at: highest(limits[name], at),
    )


def groups_over_their_limits(record):
    limits = record.group_limits
    return over_their_limits(
        record,
        lambda run: run.group,
        lambda group, at: highest(limits.get(group, []), at, highest(limits[None], at)),
    )


def overlapping_keys(record):
    """A key gives a new job only after its last one has finished."""
    return [
        later
        for added in record.keyed.values()
        for (earlier, _), (later, added_at) in pairwise(sorted(added))
        if not record.runs[earlier] or record.runs[earlier][-1].began_at > added_at
    ]


def leaks(record):
    """Of the longest-lived worker: the end against the end of its first quarter."""
    samples = max(record.resources.values(), key=len)
    early, final = samples[: len(samples) // 4 + 3], samples[-1]
    return [
        f"{what} grew from {max(sample[index] for sample in early):.0f} to {final[index]:.0f}"
        for index, (what, slack) in enumerate([("threads", 2), ("open files", 6), ("peak MiB", 15)])
        if final[index] > max(sample[index] for sample in early) + slack
    ]


def violations(record, stored):
    found = {
        "lost": lost(record, stored),
        "ran twice with no fault to explain it": unexplained_repeats(record),
        "result from a stale claim": stale_results(record, stored),
        "became active under a pause": active_under_a_pause(record, record.pauses),
        "became active under its group's pause": active_under_a_pause(record, record.group_pauses),
        "ordered jobs overlapped": overlapping_ordered(record),
        "ordered jobs started out of order": out_of_order(record),
        "a name went over its limit": names_over_their_limits(record),
        "a group went over its limit": groups_over_their_limits(record),
        "a group was stranded": sorted(
            {job.group for job in stored.values() if job.group and job.state == "waiting"}
        ),
        "not cancelled": [
            i for i in record.cancelled if stored[i].state not in ("cancelled", "completed")
        ],
        "started after it had expired": started_when_expired(record),
        "a batch was too large or mixed": bad_batches(record),
        "parent ran without its children's results": record.early_parents,
        "tick fired twice": [ids for ids in record.ticks.values() if len(ids) > 1],
        "two unfinished jobs with one key": overlapping_keys(record),
        "leaked": leaks(record),
    }
    return {kind: cases for kind, cases in found.items() if cases}
