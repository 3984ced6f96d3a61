"""In a chain, each result is the next job's argument."""

from dataclasses import dataclass
from functools import partial

import pytest

from conveyor_pg import InvalidType, InvalidValue, NewJob, chain
from tests.support import PROMPTLY, wait_for_state


@dataclass
class Page:
    words: set[str]


def test_each_kind_of_link_gets_the_result_before_it_even_after_a_retry(sync_app):
    queue, other, texts = sync_app.queue(), sync_app.queue("other"), [None, "b a"]

    @queue.task(max_attempts=1)
    def fetch(url: str) -> Page:
        return Page(set(texts.pop(0).split()))

    @queue.task
    async def parse(page: Page, reverse: bool = False) -> list[str]:
        return sorted(page.words, reverse=reverse)

    @other.task
    def join(separator: str, words: list[str], *, end: str) -> Page:
        return Page({separator.join(words) + end})

    count = other.define("count", Page, priority=3)
    count.handler(lambda job: job.data.words.pop())
    plain = NewJob("plain")
    links = parse.using(priority=5), partial(join, "-", end="!"), count, plain, plain
    last = sync_app.store.add_flow(chain(fetch.using(group="acme").new("url"), *links))
    assert (last.queue_name, last.group) == ("other", "acme") and not plain.children
    sync_app.worker([fetch, parse])
    sync_app.worker([join, count], "other")
    sync_app.worker({"plain": lambda job: [job.data]}, "other")
    assert "fetch" in wait_for_state(other, last, "failed", PROMPTLY).errors[-1].message
    other.retry(last.id)
    assert wait_for_state(other, last, "completed", PROMPTLY).result == [["a-b!"]]
    [joined], [counted] = other.get_jobs(None, "join"), other.get_jobs(None, "count")
    assert joined.data == {"separator": "-", "words": ["a", "b"], "end": "!"}
    assert (queue.get_jobs(None, "parse")[0].priority, counted.priority) == (5, 3)


def test_a_link_gets_none_and_keeps_its_delay(sync_app):
    queue = sync_app.queue()
    take = queue.task(name="take")(lambda value: value)
    last = sync_app.store.add_flow(chain(take.new(None), take.using(delay="1h")))
    sync_app.worker([take])
    assert wait_for_state(queue, last, "delayed", PROMPTLY).data == {"value": None}


def test_mistakes_are_refused_when_the_chain_is_built(sync_app):
    queue, first = sync_app.queue(), NewJob("n")

    @queue.task
    def two(a: int, b: int) -> None: ...

    none = queue.task(name="none")(lambda *args: None)
    assert chain(first) is first
    with pytest.raises(TypeError, match="first"):
        chain()
    with pytest.raises(InvalidType, match=r"\.new\(\)"):
        chain(two)
    for link, error, message in [
        (none, InvalidType, "no parameter left"),
        (partial(two, 1, 2), InvalidType, "no parameter left"),
        (two, InvalidType, "nothing to 'b'"),
        (partial(two, c=1), InvalidType, "'c'"),
        (partial(two, b="one"), InvalidType, "argument 'b'"),
        (print, InvalidType, "a task"),
        (two.new(1, 2), InvalidValue, "neither data nor children"),
        (chain(first, first), InvalidValue, "neither data nor children"),
        (NewJob("n", on_child_failure="ignore"), InvalidValue, "cannot ignore"),
    ]:
        with pytest.raises(error, match=f"in link 2 of the chain: .*{message}"):
            chain(first, link)
