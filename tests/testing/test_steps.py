"""The helpers for testing a handler that has steps."""

import asyncio
from dataclasses import dataclass

import pytest

from conveyor_pg import AsyncSteps, NewJob, SignalTimeout, Steps, Suspended
from conveyor_pg.testing import (
    get_step_results,
    make_job,
    run_due_jobs,
    running,
    send_signal,
    skip_sleep,
    time_out,
)


@dataclass
class Draft:
    text: str


def write(topic) -> Draft:
    return Draft(f"On {topic}")


def publish(job):
    steps = Steps(job, pausable=True)
    draft = steps.run("draft", write, job.data)
    try:
        editor = steps.wait_for("approval", "3d")
    except SignalTimeout:
        editor = "nobody"
    steps.sleep("cool-off", "1h")
    return f"{draft.text}, approved by {editor}"


def test_a_handler_with_steps_runs_with_no_database():
    with pytest.raises(Suspended):
        publish(job := make_job("tea"))
    assert get_step_results(job) == {"draft": {"text": "On tea"}}
    replay = {"steps": get_step_results(job), "signals": {"approval": "ada"}}
    with pytest.raises(Suspended):
        publish(make_job("coffee", **replay))
    assert publish(make_job("coffee", **replay, skip_waits=True)) == "On tea, approved by ada"
    given = {"draft": Draft("Given"), "cool-off": None}
    assert publish(make_job("", steps=given, signals={"approval": "bo"})) == "Given, approved by bo"
    assert publish(make_job("tea", skip_waits=True)) == "On tea, approved by nobody"
    with pytest.raises(Suspended):
        publish(make_job("tea", skip_waits=True, should_stop=True))


def test_so_does_an_async_task_and_its_connection_is_left_alone():
    async def task():
        steps = AsyncSteps()
        await asyncio.gather(steps.run("a", int, connection=object()), steps.sleep("b", "1h"))
        await steps.wait_for("no timeout")

    with running(make_job({}, skip_waits=True)) as job, pytest.raises(Suspended):
        asyncio.run(task())
    assert get_step_results(job) == {"a": 0, "b": None}


def test_waits_are_ended_by_hand_between_runs(sync_app):
    queue, worker = sync_app.queue(), sync_app.worker(publish, start=False)
    approved, ignored = queue.add("n", "tea"), queue.add("n", "coffee")
    assert run_due_jobs(worker) == []
    with pytest.raises(AssertionError, match=r'(?s)in no sleep.*waiting for the signal "approval"'):
        skip_sleep(queue, approved)
    send_signal(queue, approved, "approval", "ada")
    time_out(queue, ignored.id, "approval")
    assert run_due_jobs(worker) == []
    with pytest.raises(AssertionError, match="timed-out"):
        send_signal(queue, ignored, "approval")
    with pytest.raises(AssertionError, match="in no sleep named 'other'"):
        skip_sleep(queue, approved, "other")
    skip_sleep(queue, approved, "cool-off")
    skip_sleep(queue, ignored)
    results = sorted(job.result for job in run_due_jobs(worker))
    assert results == ["On coffee, approved by nobody", "On tea, approved by ada"]


def test_the_results_of_children_are_given_too():
    def count(job):
        return sum(Steps(job).children("parts", [NewJob("part")] * 2))

    assert count(make_job({}, steps={"parts": [1, 2]})) == 3
    with pytest.raises(Suspended):
        count(make_job({}, skip_waits=True))
