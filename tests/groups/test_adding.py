"""Every way of adding a job takes a group, and every read returns it."""

import json
import uuid

import pytest

from conveyor_pg import InvalidType, InvalidValue, NewJob
from conveyor_pg._ops.enqueue import encoding
from conveyor_pg._ops.enqueue.encoding import JobEncoder
from conveyor_pg.testing import assert_enqueued, make_job
from conveyor_pg.worker.maintenance.scheduler import Scheduler
from tests.support import wait_for


def stored(sql):
    return sql("select group_name, ordered, skip_failed from conveyor.jobs order by id")


def test_an_add_and_each_read_agree_on_the_group(queue, sql):
    added = [queue.add("a", group="o'k <b>", ordered=True, skip_failed=True), queue.add("a")]
    added += queue.add_bulk([NewJob("a", group="x"), NewJob("a", group="y", dedup_key="k")])
    assert [(job.group, job.ordered) for job in added] == [row[:2] for row in stored(sql)]
    assert stored(sql)[:2] == [("o'k <b>", True, True), (None, False, False)]
    assert added == queue.get_jobs(oldest_first=True) == [queue.get_job(job.id) for job in added]


def test_jobs_that_differ_only_in_data_and_group_are_one_run(sync_app, sql, monkeypatch):
    def jobs():
        yield NewJob("a", 0)
        reused = NewJob("a")
        for reused.data, reused.options["group"] in enumerate(["x", "x", None, "y"], 1):
            yield reused
        yield NewJob("a", 5)
        yield NewJob("a", 6, group="z")

    for default in (None, "usual"):
        batch = JobEncoder({"group": default} if default else {})
        for new in jobs():
            batch.append(new)
        [run] = batch.runs
        assert run.groups == [default, "x", "x", default, "y", default, "z"]

    monkeypatch.setattr(encoding, "_CHUNK_BYTES", 210)
    added = sync_app.queue(group="usual").add_bulk(jobs())
    assert [(job.data, job.group) for job in added] == list(enumerate(run.groups))
    assert sql("select data, group_name from conveyor.jobs order by id") == list(
        enumerate(run.groups)
    )


def test_defaults_may_give_the_order_while_each_add_gives_the_group(sync_app, sql):
    queue = sync_app.queue(ordered=True, skip_failed=True)
    sync = sync_app.queue().define("sync", int, ordered=True, skip_failed=True)
    for add in (
        lambda **options: queue.add("a", **options),
        lambda **options: sync.add(1, **options),
    ):
        add(group="g")
        add(ordered=False)
        with pytest.raises(InvalidValue, match=r"needs a group.*ordered=False"):
            add()
    assert stored(sql) == [("g", True, True), (None, False, False)] * 2
    assert_enqueued(queue, "sync", group="g", ordered=True)
    assert make_job(1, group="g").group == "g"


def test_a_bad_group_is_refused_wherever_it_is_in_a_batch(sync_app, sql):
    queue = sync_app.queue()
    for options, kind, message in [
        ({"group": 7}, InvalidType, r"not int: 7\. Convert it with str\(\)"),
        ({"group": uuid.uuid4()}, InvalidType, r"Convert it with str\(\)"),
        ({"group": b"x"}, InvalidType, "must be a string"),
        ({"group": ""}, InvalidValue, "group is empty"),
        ({"group": "x "}, InvalidValue, "stray spaces"),
        ({"group": "__all__"}, InvalidValue, "reserved"),
        ({"group": "ALL__"}, InvalidValue, "reserved"),
        ({"group": "x\n"}, InvalidValue, "stray spaces"),
        ({"group": "x" * 256}, InvalidValue, "256 bytes"),
        ({"group": "é" * 128}, InvalidValue, "256 bytes"),
        ({"group": "a\0"}, InvalidValue, "NUL"),
        ({"group": None}, InvalidValue, "needs a group"),
        ({"ordered": 1}, InvalidType, "True or False"),
        ({"ordered": None, "skip_failed": True}, InvalidValue, "needs ordered=True"),
    ]:
        good = {"group": "g", "ordered": True}
        for before in ([], [NewJob("a", **good)]):
            with pytest.raises(kind, match=rf"jobs\[{len(before)}\].*{message}"):
                queue.add_bulk([*before, NewJob("a", **good | options)])
    assert not stored(sql)


def test_a_schedule_adds_to_its_group(sync_app, sql):
    queue = sync_app.queue(group="usual")
    queue.every(0.01, "a", group="g", ordered=True, max_runs=1)
    queue.every(0.01, "b", max_runs=1)
    wait_for(lambda: (queue._database.run(Scheduler("q")()), len(stored(sql)) == 2)[1])
    assert sorted(stored(sql)) == [("g", True, False), ("usual", False, False)]

    with pytest.raises(InvalidValue, match="give each its own key"):
        sync_app.queue().every("1h", "a", group="another")
    sync_app.queue().every("1h", "a", group="g")
    sync_app.queue().every("1h", "b", group="another", key="b")
    assert [schedule.group for schedule in queue.get_schedules()] == ["g", "another"]


def test_children_inherit_the_group_but_not_the_order(sync_app, sql):
    defined = sync_app.queue(group="usual").define("defined", int)
    children = [
        NewJob("b", queue_name="r"),
        NewJob("c", group="y", children=[NewJob("d")]),
        defined.new(1),
    ]
    root = sync_app.store.add_flow(
        NewJob("a", queue_name="q", group="x", ordered=True, children=children)
    )
    assert [row[:2] for row in stored(sql)] == [("x", True), *((group, False) for group in "xyxy")]
    for read in (root.children, sync_app.store.get_children(root.id)):
        assert [child.group for child in read] == list("xyx")
    assert sync_app.store.add_flow(defined.new(1)).group == "usual"


def test_an_ordered_job_may_have_no_ordered_descendant(sync_app, sql):
    steps = [NewJob("step", ordered=True), NewJob("step", group="other", ordered=True)]
    for step in steps:
        below = [NewJob("middle", children=[step])]
        with pytest.raises(InvalidValue, match=r"'step'.*'top' above it.*for ever"):
            sync_app.store.add_flow(
                NewJob("top", queue_name="q", group="g", ordered=True, children=below)
            )
    sync_app.store.add_flow(NewJob("top", queue_name="q", group="g", children=steps))
    assert [row[:2] for row in stored(sql)] == [("g", False), ("g", True), ("other", True)]


@pytest.mark.slow
def test_the_cli_adds_and_shows_a_group(cli, sql):
    lines = [{"name": "a"}, {"name": "a", "group": "own"}, {"name": "a", "ordered": False}]
    options = ("add", "q", "--file", "-", "--group", "g", "--ordered", "--skip-failed")
    assert cli(*options, stdin="\n".join(map(json.dumps, lines))).returncode == 0
    assert stored(sql) == [("g", True, True), ("own", True, True), ("g", False, False)]
    refused = cli(*options, stdin='{"name": "a", "group": 7}')
    assert "line 1: the group 7 is a number: write it in quotes" in refused.stderr
    shown = [line.split() for line in cli("jobs", "show", "1").stdout.splitlines()]
    assert ["group", "g"] in shown and ["ordered", "true"] in shown


def test_a_parents_handler_sees_its_childrens_groups(sync_app):
    children = [NewJob("b", ordered=True), NewJob("b", "x" * 1000, group="y")]
    root = sync_app.store.add_flow(NewJob("a", queue_name="q", group="x", children=children))
    sync_app.worker(lambda job: [[each.group, each.ordered] for each in (job, *job.children)])
    seen = sync_app.queue().wait_until_finished(root.id, 20)
    assert seen == [["x", False], ["x", True], ["y", False]]
