"""When a worker calls the database. Pacing is pure, so these tests give it the time."""

from types import SimpleNamespace

import pytest

from conveyor_pg._ops.claim import Fetched
from conveyor_pg.worker.pacing import BUSY_PERIOD, CHORE_RECHECK, CURSOR_LIFETIME, Pacing

POLL = 60
A, B, C = (SimpleNamespace(id=n) for n in (1, 2, 82))


@pytest.fixture
def pacing():
    return Pacing(POLL)


def fetch(pacing, now, slots, claims, next_due=None, chores_due=False, throttled_for=None):
    pacing.before_fetch(now)
    return pacing.after_fetch(now, slots, Fetched(claims, [], next_due, chores_due, throttled_for))


def test_an_idle_worker_asks_to_be_woken_and_rests_for_its_poll_interval(pacing):
    assert fetch(pacing, 1, 10, []) == (1 + POLL, True)


def test_a_full_worker_spares_producers_the_notify_and_goes_on_from_its_last_job(pacing):
    assert fetch(pacing, 1, 2, [A, B]) == (1 + POLL, False)
    assert pacing.before_fetch(1.01) == B


def test_an_idle_worker_with_one_slot_takes_a_lone_job_in_two_fetches(pacing):
    fetch(pacing, 1, 1, [])
    assert fetch(pacing, 2, 1, [A]) == (2 + POLL, None)
    assert fetch(pacing, 2.01, 1, []) == (2.01 + POLL, True)
    fetch(pacing, 3, 1, [B])
    assert fetch(pacing, 3.01, 1, [C]) == (3.01 + POLL, False)


def test_the_cursor_expires_however_busy_the_worker_is(pacing):
    fetch(pacing, 1, 1, [A])
    fetch(pacing, 1 + CURSOR_LIFETIME / 2, 1, [B])
    assert pacing.before_fetch(1 + CURSOR_LIFETIME) is None


def test_a_change_during_a_fetch_drops_the_cursor_that_the_fetch_leaves(pacing):
    pacing.before_fetch(1)
    pacing.drop_cursor()
    pacing.after_fetch(1, 1, Fetched([A], [], None, False, None))
    assert pacing.before_fetch(1) is None


def test_a_short_claim_from_the_cursor_is_followed_at_once_by_one_from_the_head(pacing):
    fetch(pacing, 1, 1, [A])
    assert fetch(pacing, 1.01, 1, []) == (1.01, None)
    assert pacing.before_fetch(1.01) is None


def test_after_several_jobs_it_polls_more_and_more_slowly_and_then_sleeps(pacing):
    rest, waits = fetch(pacing, 0, 10, [A, B]), []
    while True:
        now, rest = rest.until, fetch(pacing, rest.until, 10, [])
        if rest.wants_notify:
            break
        waits.append(round(rest.until - now, 4))
    assert waits == [0.002, 0.004, 0.008, 0.016] and now >= BUSY_PERIOD


@pytest.mark.parametrize(
    "reply, wait",
    [({"next_due": 3}, 3), ({"throttled_for": 0.5}, 0.5), ({"chores_due": True}, CHORE_RECHECK)],
)
def test_it_comes_back_for_a_delay_a_rate_or_a_chore(pacing, reply, wait):
    assert fetch(pacing, 1, 10, [], **reply).until == 1 + wait


def test_it_asks_again_soon_when_the_database_cannot_tell(pacing):
    assert fetch(pacing, 1, 10, None) == (1.001, None)


def test_where_fetches_from_the_head_are_slow_the_cursor_lasts_longer(pacing):
    fetch(pacing, 1, 1, [A])
    fetch(pacing, 1.01, 1, [B])
    for began, lifetime in ((2, CURSOR_LIFETIME), (3, 19 * 0.03)):
        assert pacing.before_fetch(began) is None
        pacing.after_fetch(ended := began + 0.03, 1, Fetched([B], [], None, False, None))
        fetch(pacing, ended, 1, [C])
        assert pacing.before_fetch(ended + lifetime - 0.01) == C
        assert pacing.before_fetch(ended + lifetime + 0.01) is None


def test_the_stride_follows_a_wider_gap_between_ids_at_once_and_a_narrower_one_slowly(pacing):
    strides = []
    for claim in (A, B, C, SimpleNamespace(id=83)):
        fetch(pacing, 1, 1, [claim])
        strides.append(pacing.stride)
    assert strides == [0, 1, 80, 70]
