"""Loading what does not travel with a claim: large payloads, and a parent's children."""

import copy
import pickle
import sys

import pytest

from conveyor_pg import NewJob, NotFound
from conveyor_pg._db.dedicated import DedicatedConnection
from tests.support import Recorder, wait_for, wait_for_state


def add_parent(sql, children, data="'null'", result="null"):
    """A flow as it stands once its last child has completed."""
    parent = sql.value("""insert into conveyor.jobs (queue_name, name, on_child_failure)
                          values ('q', 'parent', 'fail') returning id""")
    sql(f"""insert into conveyor.jobs (queue_name, name, parent_id, state, finished_at, data, result)
            select 'q', 'child', {parent}, 'completed', now(), {data}, {result}
            from generate_series(1, {children}) n""")
    return parent


@pytest.fixture
def loads(monkeypatch):
    """How many characters came in each reply to a worker's statements that load."""
    sizes, execute = [], DedicatedConnection.execute

    async def measured(self, step):
        rows = await execute(self, step)
        if "read_payloads" in step.sql:
            sizes.append(len(repr(rows)))
        return rows

    monkeypatch.setattr(DedicatedConnection, "execute", measured)
    return sizes


def test_the_parents_of_a_claim_load_in_one_round_trip(sync_app, sql, loads):
    parents, handler = [add_parent(sql, 3, result="to_jsonb(n)") for _ in range(50)], Recorder()
    sync_app.worker(handler, concurrency=50)
    wait_for(lambda: len(handler.jobs) == 50)
    assert sorted(handler.ids) == parents and len(loads) == 1
    assert {tuple(child.result for child in job.children) for job in handler.jobs} == {(1, 2, 3)}


def test_large_results_come_in_pages_and_in_order(sync_app, sql, loads):
    add_parent(sql, 12, result="jsonb_build_array(n, repeat('x', 1000000))")
    sync_app.worker(handler := Recorder(), start=False).drain()
    assert [child.result[0] for child in handler.jobs[0].children] == list(range(1, 13))
    assert max(loads) < 5_000_000


def test_a_childs_data_and_logs_are_read_only_when_they_are_used(app, queue, sql, loads):
    parent = add_parent(sql, 6, data="jsonb_build_array(n, repeat('x', 1000000))")
    sql("update conveyor.jobs set logs = jsonb_build_array(repeat('y', 2000)) where name = 'child'")
    children = []

    async def handle(job):
        children.extend(job.children)
        return [child.data[0] for child in reversed(job.children)]

    app.worker(handle)
    assert queue.wait_until_finished(parent, 20) == [6, 5, 4, 3, 2, 1] and sum(loads) < 10_000
    sql("delete from conveyor.jobs where id = %s", children[5].id)
    with pytest.raises(NotFound, match="its logs cannot be read"):
        _ = children[5].logs
    stored = queue.get_job(children[0].id)
    assert (
        children[0] == stored == copy.copy(children[0]) == pickle.loads(pickle.dumps(children[0]))
    )
    assert children[0].as_dict() == stored.as_dict() and stored.logs == ["y" * 2000]


def break_loading(sql, job_id, how):
    sql(f"""alter function conveyor.child_ids rename to real_child_ids;
            create function conveyor.child_ids(parent bigint) returns bigint[] language plpgsql as $$
            begin
              if parent = {job_id} then {how}; end if;
              return conveyor.real_child_ids(parent);
            end $$""")


@pytest.mark.parametrize(
    "how", ["raise out_of_memory", "perform pg_terminate_backend(pg_backend_pid()), pg_sleep(5)"]
)
def test_a_job_that_cannot_be_loaded_fails_alone(sync_app, sql, how):
    queue, bad, good = sync_app.queue(), add_parent(sql, 1), add_parent(sql, 1)
    others = [queue.get_job(good), *queue.add_bulk([NewJob("a"), NewJob("a", "x" * 100_000)])]
    sql("update conveyor.jobs set max_attempts = 1")
    break_loading(sql, bad, how)
    sync_app.worker(Recorder(), concurrency=10)
    [error] = wait_for_state(queue, queue.get_job(bad), "failed").errors
    assert error.type == "PayloadError" and "could not be loaded" in error.message
    assert not any(wait_for_state(queue, job, "completed").errors for job in others)


@pytest.mark.slow
def test_a_slow_load_holds_up_neither_the_jobs_claimed_with_it_nor_a_shutdown(
    sync_app, sql, console
):
    queue, parent, handler = sync_app.queue(), add_parent(sql, 1), Recorder()
    small = queue.add("small")
    break_loading(sql, parent, "perform pg_advisory_xact_lock(1)")
    console("select pg_advisory_xact_lock(1)")
    worker = sync_app.worker(handler, concurrency=2)
    wait_for(lambda: handler.ids == [small.id])
    worker.close(0)
    assert handler.ids == [small.id] and worker.health == "stopped"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits a process's address space")
def test_a_parent_whose_childrens_results_exceed_memory_fails_alone(sync_app, sql, spawn):
    queue = sync_app.queue()
    spawn("""
        import resource
        async def handle(job):
            if job.name == "limit":
                size = int(open("/proc/self/statm").read().split()[0]) * 4096 + (150 << 20)
                resource.setrlimit(resource.RLIMIT_AS, (size, size))
        worker = Worker("q", handle, store=Store(), concurrency=10)
    """)
    wait_for_state(queue, queue.add("limit"), "completed")
    with sql.transaction():
        parent = add_parent(sql, 400, result="to_jsonb(repeat('x', 1000000))")
        sql("update conveyor.jobs set max_attempts = 1 where id = %s", parent)
        small = queue.add_bulk([NewJob("small")] * 9, connection=sql)
    assert (
        "could not be loaded"
        in wait_for_state(queue, queue.get_job(parent), "failed", 60).errors[0].message
    )
    assert {
        (job.attempt, job.stalls) for job in (wait_for_state(queue, s, "completed") for s in small)
    } == {(1, 0)}
