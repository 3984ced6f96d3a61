"""The promises of steps. Each case names a job, and a step where there is one."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

CHILDREN = 2  # of each job with steps


class Stored(NamedTuple):
    """What the database holds at the end."""

    steps: list  # (id, name, the claim that ran it, when it was written)
    charges: list  # an id for each row
    children: list  # the parent's id for each child


@dataclass
class StepRecord:
    added: set = field(default_factory=set)
    pauses: list = field(default_factory=list)
    sent: dict = field(default_factory=lambda: defaultdict(list))  # (id, name): [(data, reply)]
    ran: dict = field(default_factory=lambda: defaultdict(list))  # (id, name): [(claim, when)]
    returned: dict = field(default_factory=lambda: defaultdict(set))  # (id, name): values


def run_again(steps):
    """No claim runs a step that an earlier one got back from `run`."""
    return [
        key
        for key, runs in steps.ran.items()
        if any(claim > recorder for recorder in steps.returned[key] for claim, _ in runs)
    ]


def signals_lost(steps):
    return [
        key
        for key, sends in steps.sent.items()
        if any(reply == "sent" for _, reply in sends) and "timed out" in steps.returned[key]
    ]


def signals_seen_twice(steps):
    """Only the first signal of a name counts, and every attempt sees that one."""
    return [
        key
        for key, sends in steps.sent.items()
        if steps.returned[key] - {sends[0][0], "timed out"}
        or any(reply == "sent" for _, reply in sends[1:])
    ]


def not_exactly(count, steps, ids):
    counts = Counter(ids)
    return [job_id for job_id in steps.added if counts[job_id] != count]


def written_when_stale(record, stored):
    return [
        (job_id, name)
        for job_id, name, claim, written_at in stored.steps
        if any(claim < run.claimed_at < written_at for run in record.runs[job_id])
    ]


def ran_on_under_a_pause(record):
    ends, found = defaultdict(list), []
    for (job_id, _), runs in record.steps.ran.items():
        for claim, when in runs:
            ends[job_id, claim].append(when)
    windows = [*record.pauses, *record.group_pauses, *record.steps.pauses]
    for (job_id, _), times in ends.items():
        run, first, last = record.runs[job_id][0], min(times), max(times)
        found += [
            job_id
            for window in windows
            if window.from_time < last and first < window.to_time and window.queue == run.queue
            and window.job_name in (None, run.name) and window.group in (None, run.group)
            and sum(window.from_time < when < window.to_time for when in times) > 1
        ]  # fmt: skip
    return found


def violations(record, stored):
    steps = record.steps
    found = {
        "a step ran again after it had returned": run_again(steps),
        "a step's writes did not happen exactly once": not_exactly(1, steps, stored.charges),
        "children were not added exactly once": not_exactly(CHILDREN, steps, stored.children),
        "a replay disagreed": [key for key, values in steps.returned.items() if len(values) > 1],
        "a signal was lost": signals_lost(steps),
        "a signal was seen twice": signals_seen_twice(steps),
        "a stale attempt recorded a step": written_when_stale(record, stored),
        "a pausable job ran on under a pause": ran_on_under_a_pause(record),
    }
    return {kind: cases for kind, cases in found.items() if cases}
