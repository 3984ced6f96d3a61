"""Sends every statement that we have, each for a few jobs, as clients and workers do."""

import time

import msgspec

from conveyor_pg import NewJob, NewSchedule, PauseGroup, PauseJobName, Queue, Store
from conveyor_pg._db.session import begin_setup
from conveyor_pg._ops import claim, jobs, limits, pauses, schedules, statement, steps, workers
from conveyor_pg._ops.claim.payloads import Children, Load, load_payloads
from conveyor_pg._ops.enqueue import encode_children, encoding
from conveyor_pg._ops.jobs import inspecting, manage
from conveyor_pg._ops.statistics import count_finished_jobs
from conveyor_pg.client.actions.pauses import find_canaries
from conveyor_pg.client.listing import preview_payloads
from conveyor_pg.values.job import STATES
from conveyor_pg.worker.maintenance.expirer import Expirer
from conveyor_pg.worker.maintenance.group_sweeper import GroupSweeper
from conveyor_pg.worker.maintenance.scheduler import Scheduler

DAY = 86400
LARGE_DATA = "x" * 100_000  # too large to travel with a claim


class Tour:
    """Each public method is a step, and they run in the order written."""

    def __init__(self, url, sql, meter, monkeypatch):
        self._sql, self._meter, self._monkeypatch = sql, meter, monkeypatch
        self._store = Store(url, schema="conveyor")
        self._store._database._execute = meter.execute
        self._run = self._store._database.run
        self._queue = Queue("q", store=self._store)
        self._lease = workers.Lease("w", [workers.ServedQueue("q")], "host", 1, 10, 3600)

    def _take(self, is_measured):
        for name, step in vars(Tour).items():
            if not name.startswith("_"):
                self._meter.step = name if is_measured else None
                step(self)

    def _fetch(self, outcomes=(), slots=0, cursor=None):
        return self._run(claim.fetch_next_jobs(self._lease, list(outcomes), slots, cursor)).claims

    def _claim(self, count, **options):
        self._queue.add_bulk([NewJob("mine", **options)] * count)
        claims = self._fetch(slots=count, cursor=self._cursor)
        assert [each.name for each in claims] == ["mine"] * count
        return claims

    def _end(self, claims, state):
        error = {"type": "E", "message": "m"} if state in ("failed", "delayed") else None
        self._fetch([claim.Outcome(each.id, each.claim, state, error=error) for each in claims])

    def _load(self, claims):
        loads = [
            Load(each, claim.job_from_claim("q", each), Children(self._run)) for each in claims
        ]
        self._run(load_payloads(loads))
        return loads

    def _send(self, name, **params):
        self._meter.execute(statement(name, **params))

    def connect(self):
        self._meter.execute(begin_setup(self._sql, None))
        self._run(workers.renew_leases([self._lease]))
        self._send("workers/extend_leases", ids=["w"])
        self._send("sessions/take_sleep_locks", queues=["q"])
        self._send("sessions/hand_over_sleep_locks", queues=["q"])
        self._send("sessions/join_watch", kind="k", is_new=True)
        self._send("sessions/leave_watch", kind="k", has_joined=True, seat=1, calls=1)
        self._run(workers.take_chore_turn("w", "q", 10))
        self._run(workers.get_live_workers("q"))
        self._send("sessions/set_watchers", listener="l", watchers='[{"queue_name": "r"}]')
        self._send("pauses/check_pauses")
        self._store.grant(self._sql.info.user, "operator")

    def claim_from_the_head(self):
        self._queue.add("mine")
        [self._cursor] = self._fetch(slots=1)
        self._end([self._cursor], "completed")

    def work(self):
        claims = self._claim(10, data=LARGE_DATA)
        self._load(claims)
        update = b'{"id": %d, "claim": 1, "progress": 1, "logs": ["x"]}' % claims[0].id
        self._run(claim.save_progress("w", [update]))
        self._run(claim.get_claims(self._lease))
        self._run(claim.check_claims(self._lease, [each.id for each in claims]))
        self._queue.explain(claims[0].id)
        for state, some in (
            ("completed", claims[:4]),
            ("failed", claims[4:7]),
            ("cancelled", claims[7:]),
        ):
            self._end(some, state)
        self._end(claims[:4], "completed")  # as after a lost reply

    def work_on_several_queues(self):
        queues = [workers.ServedQueue("idle"), workers.ServedQueue("q")]
        lease = workers.Lease("several", queues, "host", 1, 10, 3600)
        self._run(workers.renew_leases([lease]))
        self._queue.add_bulk([NewJob("mine")] * 4)
        asks = [
            claim.ask_for("idle", 4, None, None, False, True),
            claim.ask_for("q", 4, self._cursor, claim.Turns(), True, True),
        ]
        _, [_, answer] = self._run(claim.fetch_from_queues(lease, [], 4, asks))
        outcomes = [
            claim.Outcome(each.id, each.claim, state)
            for each, state in zip(
                answer.fetched.claims, ["completed", "cancelled"] * 2, strict=True
            )
        ]
        self._run(claim.get_claims(lease))
        self._run(claim.fetch_from_queues(lease, outcomes, 0, asks))
        self._run(workers.retire_worker(lease))

    def take_steps(self):
        [mine] = self._claim(1)
        asked = [
            steps.Request(loads=True, pausable=True),
            steps.Request("run", "a", msgspec.Raw(b"1"), writes=True),
            steps.Request("signal", "b", writes=True),
        ]
        for place, request in enumerate(asked, 1):
            request.place, request.id, request.claim = place, mine.id, mine.claim
        assert self._run(steps.exchange_steps("w", asked)).steps
        self._send("steps/get_transaction_id")
        with self._sql.transaction():
            began_in = self._sql.value("select pg_current_xact_id()::text")
            self._run(steps.save_step(mine.id, mine.claim, "c", b"1", began_in))
        self._fetch([claim.Outcome(mine.id, mine.claim, "delayed", is_suspended=True)])
        assert self._run(steps.exchange_steps("w", asked)).lost
        assert self._queue.signal(mine.id, "b") and self._queue.remove(mine.id)

    def explain_a_wait_and_start_afresh(self):
        [mine] = self._claim(1)
        asked = steps.Request("sleep", "a", seconds=60, writes=True)
        asked.place, asked.id, asked.claim = 1, mine.id, mine.claim
        self._run(steps.exchange_steps("w", [asked]))
        self._fetch([claim.Outcome(mine.id, mine.claim, "delayed", is_suspended=True)])
        assert "sleep" in self._queue.explain(mine.id).obstacles and self._queue.get_steps(mine.id)
        assert self._run(manage.end_waits("q", mine.id, "sleep", "a")) and self._queue.cancel(
            mine.id
        )
        assert self._queue.retry(mine.id, afresh=True) and self._queue.remove(mine.id)

    def fail_for_the_children_of_a_step(self):
        [mine] = self._claim(1)
        chunks = encode_children(claim.job_from_claim("q", mine), [NewJob("mine")], {})
        asked = steps.Request("children", "a", msgspec.Raw(steps.encode(chunks)), writes=True)
        asked.place, asked.id, asked.claim = 1, mine.id, mine.claim
        self._run(steps.exchange_steps("w", [asked]))
        self._fetch([claim.Outcome(mine.id, mine.claim, "delayed", is_suspended=True)])
        [child] = self._fetch(slots=1, cursor=self._cursor)
        self._end([child], "failed")
        self._fetch()
        [mine] = self._fetch(slots=1, cursor=self._cursor)
        asked.claim = mine.claim
        assert self._run(steps.exchange_steps("w", [asked])).steps[0].is_finished
        error = {"type": "ChildFailed", "message": "m", "steps": ["a"]}
        self._fetch([claim.Outcome(mine.id, mine.claim, "failed", error=error)])
        self._fetch()
        assert self._queue.explain(mine.id) and self._queue.retry(mine.id, afresh=True)
        assert self._queue.remove(mine.id) and self._queue.remove(child.id)
        self._fetch()

    def run_and_fail_parents(self):
        for ending in ("completed", "failed"):
            flow = NewJob("mine", queue_name="q", children=[NewJob("mine", LARGE_DATA)] * 3)
            self._store.add_flow(flow)
            self._end(self._fetch(slots=3, cursor=self._cursor), ending)
            self._fetch()
            if ending == "completed":
                [load] = self._load(self._fetch(slots=1, cursor=self._cursor))
                assert [child.data for child in load.children.loaded.values()] == [LARGE_DATA] * 3
                self._end([load.claim], "completed")
        assert self._run(jobs.take_failed_parents("q", brief=True))[0]
        assert self._queue.clean("failed", "mine")
        self._end(self._claim(3), "failed")

    def promote_delayed_jobs(self):
        self._queue.add_bulk([NewJob("soon", delay=0.001)] * 5)
        time.sleep(0.01)
        self._fetch()

    def add(self):
        runs = '[{"queue_name": "q", "name": "soon", "data": [1]}]'
        self._send("enqueue/add_merged_jobs", runs=runs, count="1")
        with self._monkeypatch.context() as patch:
            patch.setattr(encoding, "_CHUNK_BYTES", 1)
            self._queue.add_bulk([NewJob("soon", 1), NewJob("soon", 2)])
        for replaces in (False, False, True):
            self._queue.add("soon", dedup_key="key-1", dedup_replace=replaces)
        self._queue.add_bulk([NewJob("soon", dedup_key=f"key-{n}") for n in range(5)])

    def share_a_key_with_many_groups(self):
        def add(**options):
            return self._queue.add("keyed", dedup_key="shared", delay="1h", **options)

        first = add(group="mine")
        assert add(group="mine", dedup_replace=True).id == first.id
        assert add(group="mine", dedup_scope="queue").is_duplicate
        assert self._queue.cancel(first.id)
        second, ungrouped = add(group="mine"), add()
        assert self._queue.retry(first.id)
        self._fetch()
        self._queue.explain(first.id)
        assert all(self._queue.remove(job.id) for job in (first, second, ungrouped))
        self._fetch()

    def change_one_job(self):
        job = self._queue.add("soon", delay="1h")
        self._queue.get_job(job.id)
        for change in (self._queue.promote, self._queue.cancel, self._queue.retry):
            assert change(job.id)
        assert self._queue.update_job(job.id, data=1, delay="1h", expires="2h")
        assert self._run(inspecting.get_data_text(job.id, 100)) == "1"
        self._run(inspecting.get_latest_steps(job.id, 50, 100))
        self._sql(f"update conveyor.jobs set state = 'completed' where id = {job.id}")
        assert self._run(inspecting.get_standing(job.id)).may_restart and self._queue.retry(job.id)
        assert self._queue.change_priority(job.id, 1) and self._queue.remove(job.id)

    def change_a_flow(self):
        children = [NewJob("soon", children=[NewJob("soon")] * 3) for _ in range(3)]
        root = self._store.add_flow(NewJob("soon", queue_name="q", children=children))
        leaf = root.children[0].children[0]
        self._store.get_children(root.id)
        self._store.get_jobs(parent_id=root.id)
        assert len(self._run(inspecting.get_flow(root.id))[1]) == 12
        self._run(inspecting.count_retried_below(root.id))
        assert self._queue.cancel(leaf.id) and self._queue.retry(leaf.id)
        self._queue.explain(root.id)
        assert self._run(manage.count_descendants([root.id], STATES)) == 12
        assert (
            self._queue.cancel(root.id)
            and self._queue.retry(root.id)
            and self._queue.remove(root.id)
        )

    def change_a_names_jobs(self):
        assert self._queue.retry_jobs("mine") and self._queue.clean("cancelled", "mine")
        assert self._queue.purge("mine") is not None and self._queue.purge("soon")
        self._end(self._fetch(slots=3, cursor=self._cursor), "completed")

    def list_a_page(self):
        preview_payloads(self._store, self._queue.get_jobs(limit=10), 100)
        self._queue.get_jobs("completed", "mine", limit=10)
        self._queue.get_jobs("cancelled", limit=10)

    def search_and_change_a_few(self):
        self._end(self._claim(3, data={"customer": "cus_7"}), "failed")
        added = self._queue.add_bulk([NewJob("soon", delay="1h", group="sought")] * 3)
        assert self._queue.get_failures("mine", since="1h")[0].count == 3
        assert self._queue.count_jobs("failed", "mine", text="CUS_7") == 3
        assert self._queue.retry_jobs("mine", error="E", afresh=True) == 3
        assert self._queue.promote_jobs(group="sought") == 3
        assert self._queue.cancel_jobs(ids=[job.id for job in added]) == 3
        assert self._queue.remove_jobs(group="sought") == self._queue.remove_jobs(
            "mine", state="waiting"
        )

    def pause(self):
        job = self._queue.add("mine")
        pause = self._queue.pause("mine", duration="1h")
        assert self._queue.is_paused("mine") and "paused" in self._queue.explain(job.id).obstacles
        self._queue.wait_until_idle("mine")
        assert self._queue.canary(1, "mine")
        assert find_canaries(self._store, [pause]) == [{"waiting": [job.id]}]
        self._queue.get_pause_history("mine", limit=5)
        self._queue.resume("mine", ramp="10ms")
        self._queue.remove(job.id)
        self._store.pause_worker("w")
        self._store.resume_worker("w")

    def pause_a_group(self):
        added = self._queue.add_bulk(
            [NewJob("soon", group="mine", ordered=n > 1) for n in range(4)]
        )
        self._queue.pause("soon", group="mine", duration="1h")
        assert (
            self._queue.is_paused("soon", group="mine")
            and len(self._queue.canary(9, "soon", group="mine")) == 3
        )
        assert not self._queue.is_paused(group="mine")
        self._queue.wait_until_idle(group="mine")
        self._queue.resume("soon", group="mine", ramp="10ms")
        for queue_name in ("q", None):
            self._store.get_pauses(queue_name, limit=5, after="keyed-1")
            self._store.get_pause_history(queue_name, group="mine", limit=5)
            for name in ("soon", None):
                self._store.get_pause_history(queue_name, name, limit=5, of_groups="none")
        assert self._queue.purge("soon") == len(added)

    def misspell_a_group(self):
        self._queue.pause("keyed", group="keyed-1x")
        self._queue.resume("keyed", group="keyed-1x")

    def try_a_name_that_has_many_groups(self):
        job = self._queue.add("grouped", group="mine", priority=9)
        self._queue.pause("grouped")
        assert self._queue.canary(1, "grouped")
        self._queue.remove(job.id)
        self._queue.resume("grouped")

    def follow_the_history(self):
        [latest] = self._store.get_pause_history(limit=1)
        self._run(pauses.get_history_id_at(latest.happened_at))
        self._run(pauses.get_changes(latest.id - 5, 100))
        self._run(pauses.get_worker_changes(["w"], latest.id - 5, latest.id))
        self._run(pauses.prune_history(0))

    def limit(self):
        self._sql("delete from conveyor.ramps where group_name not like 'ramping-%'")
        for name in ("mine", None):
            self._queue.set_limit(name, concurrency=5, rate="1000000/s")
        self._end(self._claim(1), "completed")
        self._end(self._claim(3), "completed")
        assert self._queue.clear_limit("mine") and self._queue.clear_limit()

    def limit_groups(self):
        for group in ("mine", None):
            self._queue.set_group_limit(group, concurrency=5)
            assert self._queue.clear_group_limit(group)

    def take_turns(self):
        queue = Queue("tenants", store=self._store)
        lease = workers.Lease("t", [workers.ServedQueue("tenants")], "host", 1, 10, 3600)
        self._run(workers.renew_leases([lease]))
        queue.add_bulk([NewJob("job", group=str(n), ordered=n % 2 == 0) for n in range(40)])
        outcomes, cursor, turns = [], None, claim.Turns()
        for slots, state in ((5, "completed"), (10, "delayed"), (10, "completed"), (0, None)):
            fetched = self._run(claim.fetch_next_jobs(lease, outcomes, slots, cursor, False, turns))
            assert len(fetched.claims) == slots
            outcomes = [claim.Outcome(c.id, c.claim, state, delay=DAY) for c in fetched.claims]
            cursor, turns = max(fetched.claims, default=None), claim.Turns(fetched.ticket_cursor)
        self._run(GroupSweeper("tenants")())

    def claim_batches_and_the_newest(self):
        for is_lifo in (False, True):
            served = workers.ServedQueue("tenants", ["job"], batches={"job": (4, 0.001)})
            lease = workers.Lease(f"b{is_lifo}", [served], "host", 1, 10, 3600, is_lifo=is_lifo)
            self._run(workers.renew_leases([lease]))
            queue = Queue("tenants", store=self._store)
            queue.add_bulk([NewJob("job", group=group, priority=-2) for group in (None, "b")] * 4)
            fetched = self._run(claim.fetch_next_jobs(lease, [], 2, None, False, claim.Turns()))
            assert len(fetched.claims) == 8
            outcomes = [claim.Outcome(each.id, each.claim, "completed") for each in fetched.claims]
            self._run(claim.fetch_next_jobs(lease, outcomes, 0, None, False, claim.Turns()))

    def explain_grouped_jobs(self):
        added = self._queue.add_bulk(
            [NewJob("soon", group="mine", ordered=n > 1) for n in range(4)]
        )
        for job in added:
            self._queue.explain(job.id)
        assert self._queue.purge("soon")

    def trip_a_breaker(self):
        self._queue.set_breaker("mine", failures=1)
        claims = self._claim(1)
        assert not self._run(claim.pause_from_handlers("w", [(claims[0], PauseJobName("1h"))]))
        self._end(claims, "failed")
        assert self._run(limits.tend_breakers("q"))
        assert self._queue.clear_breaker("mine")
        self._queue.resume("mine", force=True)

    def trip_a_groups_breaker(self):
        def tend(state):
            self._sql("update conveyor.breakers set retry_at = now() where group_name = 'mine'")
            assert self._run(limits.tend_breakers("q"))
            assert self._queue.is_paused("mine", group="mine") == (state == "open")

        self._queue.set_breaker("mine", failures=1, ramp=None, per_group=True)
        claims = self._claim(1, group="mine")
        assert not self._run(claim.pause_from_handlers("w", [(claims[0], PauseGroup("1h"))]))
        self._sql("delete from conveyor.paused_groups where group_name = 'mine'")
        self._end(claims, "failed")
        tend("open")
        self._queue.add("mine", group="mine")
        tend("open")
        self._end(self._fetch(slots=1, cursor=self._cursor), "completed")
        tend("closed")
        tend("closed")
        assert self._queue.clear_breaker("mine") and self._queue.clean("failed", "mine")

    def schedule(self):
        self._queue.every(0.01, "soon")
        time.sleep(0.02)
        assert self._run(Scheduler("q")())
        assert self._queue.remove_schedule("soon") and self._queue.purge("soon")
        assert self._queue.set_schedules([NewSchedule(NewJob("declared"), every="1h")], version=1)
        self._queue.set_schedules([])

    def expire(self):
        options = ({}, {"group": "mine"}, {"dedup_key": "expiring"})
        self._queue.add_bulk([NewJob("expiring", expires=0.001, **each) for each in options])
        time.sleep(0.01)
        assert self._run(Expirer("q")())
        assert self._queue.clean("cancelled", "expiring") == 3
        self._fetch()

    def measure_demand(self):
        assert Queue("tenants", store=self._store).get_demand(10) == 10

    def rescue_and_prune(self):
        self._claim(3, max_stalls=1)
        self._run(workers.retire_worker(self._lease))
        assert self._run(workers.has_abandoned_jobs("q")) and self._run(
            workers.rescue_jobs("q", 60)
        )
        self._run(workers.has_due_jobs("q"))
        sweep = workers.Sweep(since=None)
        while not self._run(workers.prune_jobs("q", "completed", DAY, sweep)):
            pass
        self._run(workers.forget_dead_workers())
        self._run(GroupSweeper("q")())

    def count_what_has_finished(self):
        self._sql("""delete from conveyor.statistics_marks;
                     delete from conveyor.uncounted_jobs;
                     insert into conveyor.statistics_marks values ('q', now());
                     insert into conveyor.jobs (queue_name, name, state, finished_at)
                     values ('q', 'broken', 'completed', now())""")
        self._run(count_finished_jobs("q", margin=-15))

    def report_on_everything(self):
        self._store.get_status()
        self._store.get_queue_names()
        self._store.get_job_names()
        self._store.get_activity()
        self._store.get_activity(last="1m")
        self._store.get_run_times()
        for name in (
            "crowds",
            "backlog",
            "pause_status",
        ):  # A small table would need only the first.
            step = statement(f"reports/estimate_{name}", queue="q", crowds="{}")
            self._run(each for each in [step])
        self._store.get_schedules()
        self._queue.get_job_counts()
        self._queue.get_demand()
        self._queue.get_group_limits()
        self._send("reports/examine")
        self._send("reports/get_old_group_pauses", seconds=0)
        self._send("access/get_unwanted_grants")
        self._run(schedules.describe_unusable())
