"""The soak's producers. A job is promised, and noted, only once its add has returned."""

import random
import time
from contextlib import suppress
from datetime import UTC, datetime

from conveyor_pg import DatabaseError, NewJob, Queue

NAMES = ["alpha", "beta", "gamma"]


class Producer:
    """It uses only what release 0.1 has."""

    key_options = ()

    def __init__(self, store, seed, note, is_behind):
        self.store, self.queue = store, Queue("soak", store=store)
        self.random, self.note, self.is_behind = random.Random(seed), note, is_behind
        self.count = 0

    def run(self, is_over):
        has_schedule = False
        while not is_over.wait(0.005):
            with suppress(DatabaseError):
                # Its ticks go ahead of any backlog.
                has_schedule = has_schedule or self.queue.every(
                    0.1, "alpha", {"tick": True}, priority=-1
                )
                # It never stops, as a fault must find work in flight.
                self._add_many(self.random.randint(1, 200) if self.is_behind() else 3)
                if self.random.random() < 0.3:
                    self.random.choice(self._rare_adds())()

    def _rare_adds(self):
        return [self._add_flow, self._add_keyed, self._add_and_cancel, self._add_snoozer]

    def _promise(self, jobs):
        self.count += len(jobs)
        self.note("added", [job.id for job in jobs])

    def _choose_queue(self):
        return self.queue

    def _add_many(self, count):
        self._promise(self.queue.add_bulk([self._new_job() for _ in range(count)]))

    def _new_job(self, **options):
        rng = self.random
        odds_of_sleeps = [30, 69, 1] if options.get("group") else [80, 19, 1]
        data = {
            "sleep": rng.choices([0, 0.005, 0.3], odds_of_sleeps)[0],
            "failures": rng.random() < 0.02,
        }
        return NewJob(
            rng.choice(NAMES),
            data,
            priority=rng.randint(0, 2),
            delay=rng.choices([0, 0.2], [95, 5])[0],
            backoff=0.05,
            max_stalls=100,
            **options,
        )

    def _add_flow(self):
        rng = self.random

        def node(depth):
            children = [node(depth - 1) for _ in range(rng.randint(1, 3) if depth else 0)]
            return NewJob(
                rng.choice(NAMES),
                {"children": len(children), "failures": rng.random() < 0.1},
                queue_name=self._choose_queue().name,
                children=children,
                backoff=0.05,
                max_stalls=100,
            )

        level = [self.store.add_flow(node(2))]
        while level:
            self._promise(level)
            level = [child for job in level for child in job.children]

    def _add_keyed(self):
        options = dict(self.key_options, dedup_key=self.random.choice("abc"), max_stalls=100)
        job = self.queue.add(self.random.choice(NAMES), {"sleep": 0.02}, **options)
        self._promise([job])
        if not job.is_duplicate:
            self.note("keyed", job.id, job.dedup_key, time.time())

    def _add_and_cancel(self):
        name, priority = self.random.choice(NAMES), self.random.choice([-1, 3])
        job = self.queue.add(name, {"sleep": 2}, priority=priority)
        time.sleep(0.005)
        self.queue.cancel(job.id)
        self.note("cancelled", job.id)

    def _add_snoozer(self):
        self._promise([self.queue.add(self.random.choice(NAMES), {"snooze": True}, max_stalls=100)])


class NewProducer(Producer):
    """It also uses groups, order, expiry, breakers and a second queue."""

    key_options = (("dedup_scope", "queue"),)  # as release 0.1 has it

    def __init__(self, soak, seed):
        self.soak = soak
        super().__init__(soak.store, seed, soak.record.note, soak.is_behind)

    def _choose_queue(self):
        return self.soak.queues["side" if self.random.random() < 0.2 else "soak"]

    def _rare_adds(self):
        return [*super()._rare_adds(), self._add_outage]

    def _add_outage(self):
        """These fail until a moment from now, which opens a breaker."""
        if self.random.random() < 0.2:
            data, group = {"down until": time.time() + 0.5}, f"hook-{self.random.randrange(3)}7"
            options = {"priority": -1, "max_attempts": 100, "backoff": 0, "max_stalls": 100}
            new = NewJob("delta", data, group=group, **options)
            self._promise(self._choose_queue().add_bulk([new] * 5))

    def _add_many(self, count):
        queue, batch = self._choose_queue(), [self._new_featured_job() for _ in range(count)]
        asked_at, added = time.time(), queue.add_bulk(batch)
        confirmed_at = time.time()
        for new, job in zip(batch, added, strict=True):
            if job.ordered:
                self.note("ordered", job.id, f"{queue.name}/{job.group}", asked_at, confirmed_at)
            if expires_at := new.options.get("expires_at"):
                self.note("expiring", job.id, expires_at.timestamp())
        self._promise(added)

    def _new_featured_job(self):
        """Groups come and go, so that later work cannot cover for a group that was stranded."""
        rng, age = self.random, len(self.soak.record.added)
        tenant = f"tenant-{age // 300 + rng.randrange(10)}"
        order = f"order-{age // 30 + rng.randrange(30)}"
        group = rng.choices([None, tenant, order], [70, 20, 10])[0]
        ordered = group is not None and rng.random() < (0.1 if group == tenant else 0.7)
        new = self._new_job(group=group, ordered=ordered)
        if ordered and rng.random() < 0.02:
            new.data, new.options["max_attempts"] = {"doomed": True}, 1
        elif rng.random() < 0.05:  # It has expired already, or will in the queue, or after a run.
            seconds = rng.choice([-1, rng.uniform(0, 0.3), rng.uniform(0, 5)])
            new.options["expires_at"] = datetime.fromtimestamp(time.time() + seconds, UTC)
            new.data["failures"] = rng.random() < 0.3
        elif rng.random() < 0.02:
            new.data["crash"] = True
        return new
