"""The short soak, and proof that its checker notices each missing safeguard."""

import os
import re
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

from conveyor_pg import NewJob
from tests.soak.check import Cut
from tests.soak.producer import NewProducer
from tests.soak.run import FAULTS, Soak, shuffled_faults
from tests.soak.sabotage import rewrite
from tests.support import wait_for, wait_for_state

pytestmark = [pytest.mark.slow, pytest.mark.alone, pytest.mark.usefixtures("local_binaries")]

# One soak does for every sabotage, as each reaches its own jobs: those of one name, or of the groups
# whose names end in certain digits.
SABOTAGES = [
    # The barrier of a pause.
    ("take_barrier", r"(?s)(perform pg_advisory_xact_lock\(.*?\));", r"\1 where may_unblock;"),
    # The guard that lets only the latest claim write. The write must then not start a completed job.
    ("write_jobs", "state = 'active' then", "state in ('active', 'completed') then"),
    ("write_jobs", "state = 'active' and claim = ", r"group_name is null and name = 'alpha' or \g<0>"),
    # The order: every ordered job that is waiting counts as the head.
    ("ordered_head", "limit 1", "limit case when wanted !~ '[01]$' then 1 end"),
    # The look at a job's expiry.
    ("may_take", "job.expires_at is null", "true"),
    # The counts of running jobs, of a group and of a name.
    ("count_running", r"\(queue, 'active', wanted\)", r"\g<0> and wanted !~ '[234]$'"),
    ("gates", "and name = gated", "and false"),
    # The tickets that follow a completed job.
    ("release_groups", r"id = any \(ids\)", r"\g<0> and group_name !~ '[56]$'"),
    # For steps: the replay, the record in a handler's transaction, the claim's guard, the look for a pause.
    ("exchange_steps", "where loads and", r"\g<0> name not in ('a', 'parts') and"),
    ("confirm_step", r"values \((.*)\);", r"select \1 where job % 2 = 0;"),
    ("exchange_steps", r"and \((?=state = 'active')", r"\g<0>r.name ~ '^slow' or "),
    ("is_held_while_running", "where id = job", "where false"),
    # The look for children that have been added already.
    ("take_children_step", "if not found then",
     r"if found and chunks is not null then perform conveyor.insert_flows(chunks, job); els\g<0>"),
    # The record of a signal, and the refusal of a second one.
    ("signal", r"values \((job, 'signal', .*)\)", r"select \1 where step <> 'reminder'"),
    ("signal", "if earlier.finished_at is not null", r"\g<0> and step <> 'approval'"),
]  # fmt: skip
SYMPTOMS = {
    "became active under a pause": "",
    "became active under its group's pause": "",
    "result from a stale claim": "",
    "ordered jobs overlapped": "[01]$",
    "ordered jobs started out of order": "[01]$",
    "started after it had expired": "",
    "a group went over its limit": "[234]$",
    "a name went over its limit": "",
    "a group was stranded": "[56]$",
    "a step ran again after it had returned": "'a'",
    "a step's writes did not happen exactly once": "[13579]$",
    "a stale attempt recorded a step": "slow",
    "a pausable job ran on under a pause": "",
    "children were not added exactly once": "",
    "a replay disagreed": "'a'",
    "a signal was lost": "reminder",
    "a signal was seen twice": "approval",
}


class CrowdingProducer(NewProducer):
    def _new_featured_job(self):
        """Two groups are in nearly every claim, with jobs that are slow enough to overlap."""
        options = {"priority": -1, "max_stalls": 100}
        limited = NewJob("gamma", {"sleep": 0.3}, group="tenant-2", **options)
        ordered = NewJob("beta", {"sleep": 0.3}, group="busy-0", ordered=True, **options)
        expired = NewJob("alpha", {}, expires_at=datetime.now(UTC) - timedelta(hours=1), **options)
        kinds = [limited, ordered, expired, super()._new_featured_job()]
        return self.random.choices(kinds, [5, 2, 1, 92])[0]


class SabotagedSoak(Soak):
    """It makes each race easy to lose."""

    name_limits = (None, 2, 2)
    producer_class = CrowdingProducer
    lease, patience = 3, 9

    def _prepare_database(self):
        super()._prepare_database()
        for change in SABOTAGES:
            rewrite(self.cluster.sql, *change)
        slowly = r"perform pg_sleep(0.03) where taken <> '{}'; \g<0>"
        self.quick_claim = rewrite(self.cluster.sql, "write_jobs", "return written;", slowly)
        self.cluster.sql("select conveyor.set_group_limit('soak', 'busy-0', 1000)")

    def freeze(self, _):
        """Freezes a worker in the middle of some jobs, until others have completed them."""
        plans = [{"slow step": 1}, {"sleep": 1}] * 4
        new = [NewJob("alpha", plan, priority=-2, max_stalls=100) for plan in plans]
        jobs = self.queue.add_bulk(new)

        def find_worker():
            notes = "".join(file.read_text() for file in self.folder.glob("*.jsonl"))
            return re.search(rf'\["run", {jobs[0].id}, \S+ \S+ (\d+),', notes)

        pid = int(wait_for(find_worker, 60, 0.02)[1])
        began = time.time()
        os.kill(pid, signal.SIGSTOP)
        for job in jobs:
            wait_for_state(self.queue, job, "completed", 60)
        os.kill(pid, signal.SIGCONT)
        self.record.cuts.append(Cut(pid, began, time.time()))

    def _judge(self):
        self.cluster.sql(self.quick_claim)
        return super()._judge()


def test_every_promise_holds_through_every_kind_of_fault():
    figures, violations = Soak(1, 10_000, shuffled_faults(1, len(FAULTS))).run()
    assert violations == {}
    assert figures["jobs"] >= 10_000 and len(figures["faults"]) == len(FAULTS)
    assert figures["pauses"] > 5 and figures["pauses of groups"] > 5
    assert figures["ordered jobs"] > 500 and figures["changes of limits"] > 5
    assert figures["jobs with steps"] > 10 and figures["signals"]["duplicate"] > 5
    assert figures["jobs that could expire"] > 100 and figures["batches of several jobs"] > 10


def test_the_checker_notices_each_safeguard_that_is_removed():
    """A race is a matter of chance, so a few soaks may be needed to lose every one."""
    unseen = dict(SYMPTOMS)
    for seed in range(8):
        for kind, cases in SabotagedSoak(seed, 1000, ["freeze"]).run()[1].items():
            if kind in unseen and any(re.search(unseen[kind], str(case)) for case in cases):
                del unseen[kind]
        if not unseen:
            break
    assert not unseen
