"""What handlers and breakers leave in the history is pruned, and what people did is kept."""

import pytest

from tests.support import Recorder, wait_for


def outage(sql):
    """What a handler and a breaker write as they pause the name "a" and let it go."""
    sql("select conveyor.pause('q', 'a', null, now() + '1 h', 'handler', 'job 7')")
    sql("select conveyor.pause('q', 'a', null, now() + '2 h', 'handler', 'job 8')")
    sql("select conveyor.resume('q', 'a', null, 'handler', actor => 'job 8')")
    sql("select conveyor.pause('q', 'a', hold => 'breaker', actor => 'breaker')")
    sql("select conveyor.canary('q', 1, 'a', 'breaker')")
    sql("select conveyor.resume('q', 'a', null, 'breaker', false, 'breaker', '1 ms')")


def entries(queue):
    return [(change.action, change.hold) for change in queue.get_pause_history()]


@pytest.mark.parametrize(
    "age, later_entries, is_pruned",
    [("31 days", 0, True), ("29 days", 0, False), ("2 h", 10**6, True), ("5 min", 10**6, False)],
)
def test_automatic_entries_go_when_old_or_far_behind_but_for_each_holds_last(
    sync_app, sql, age, later_entries, is_pruned
):
    queue = sync_app.queue()
    queue.add("a")
    outage(sql), outage(sql)
    queue.pause("a", hold="handler"), queue.canary(1, "a"), queue.resume("a", hold="handler")
    sql("select conveyor.pause('q', 'b', hold => 'breaker', actor => 'breaker')")
    sql("update conveyor.pause_history set happened_at = happened_at - %s::interval", age)
    sql(f"alter table conveyor.pause_history alter id restart with {later_entries + 1000}")
    queue.set_limit(rate="100/s")
    before = entries(queue)
    sync_app.worker(Recorder(), start=False).drain()
    kept = [
        ("resumed", "breaker"),
        *(("paused", "handler"), ("canary", None), ("resumed", "handler")),
        ("paused", "breaker"),
        ("limit", None),
    ]
    assert len(before) == 19 and entries(queue) == (kept if is_pruned else before)


def test_a_subscriber_that_falls_behind_the_pruning_still_learns_how_things_stand(sync_app, sql):
    queue, heard = sync_app.queue(), []
    sync_app.store.subscribe("q", lambda event: heard.append((event.type, event.job_name)))
    sql("select conveyor.pause('q', 'a', hold => 'breaker', actor => 'breaker')")
    wait_for(lambda: heard)
    with sql.transaction():  # The subscriber sees none of this until it has been pruned.
        sql("""select conveyor.resume('q', 'a', hold => 'breaker', actor => 'breaker'),
                      conveyor.pause('q', 'a', hold => 'breaker', actor => 'breaker')
               from generate_series(1, 20)""")
        sql("select conveyor.resume('q', 'a', hold => 'breaker', actor => 'breaker')")
        sql("select conveyor.pause('q', 'b', hold => 'breaker', actor => 'breaker')")
        sql("set constraints all immediate; set constraints all immediate")
        sql("""update conveyor.pause_history set happened_at = '2000-01-01'
               where id < (select max(id) - 1 from conveyor.pause_history)""")
        sql("select conveyor.prune_history(0)")
    wait_for(lambda: ("queue:paused", "b") in heard)
    assert heard == [("queue:paused", "a"), ("queue:resumed", "a"), ("queue:paused", "b")]
    assert queue.get_paused_job_names() == ["b"]


def test_a_subscriber_hears_more_changes_than_one_page_holds_in_order(sync_app, sql):
    heard = []
    sync_app.queue().add("a")
    sync_app.store.subscribe("q", lambda event: heard.append(event.hold))
    sql("""insert into paused_job_names (queue_name, job_name, hold)
           select 'q', 'a', n::text from generate_series(1, 1100) n""")
    wait_for(lambda: len(heard) >= 1100)
    assert heard == [str(n) for n in range(1, 1101)]
