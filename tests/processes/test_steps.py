"""Steps in tasks, and in child processes."""

import pytest

from tests.processes.step_handlers import gathered, killed, pausable
from tests.support import wait_for, wait_for_state

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("isolation", ["process", None])
def test_tasks_wait_gather_give_way_and_survive_a_kill(
    sync_app, isolated, sql, tmp_path, isolation
):
    queue, calls = sync_app.queue(), tmp_path / "calls"
    sql("create table effects ()")
    calls.touch()

    def add(task):
        calls.write_text("")
        return queue.add(task.name, {"folder": str(tmp_path)})

    def finish_with_a_signal(job):
        wait_for(lambda: "signal" in queue.explain(job.id).obstacles, 60)
        assert queue.signal(job.id, "go", {"x": 10})
        return queue.wait_until_finished(job.id, 60)

    tasks = [killed, gathered, pausable]
    isolated(tasks, concurrency=1).start() if isolation else sync_app.worker(tasks)

    assert finish_with_a_signal(add(gathered)) == [10, 1, 2]
    assert sorted(calls.read_text().split()) == ["a", "bb"]

    job = add(pausable)
    wait_for(calls.read_text)
    queue.pause()
    (tmp_path / "gate").touch()
    assert wait_for_state(queue, job, "waiting").attempt == 0 and calls.read_text() == "slow\n"
    queue.resume()
    wait_for_state(queue, job, "completed")
    assert calls.read_text() == "slow\nnext\n"

    if isolation:
        job = add(killed)
        assert finish_with_a_signal(job) == 16 and calls.read_text() == "before\n"
        assert [error.type for error in queue.get_job(job.id).errors] == ["ProcessCrashed"] * 2
        assert sql.value("select count(*) from effects") == 1
