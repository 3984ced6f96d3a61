"""The watch: which of a fleet's idle workers answer a notification.

Workers of one kind take the same jobs, so any can stand in for another. Two listeners have a seat for
each kind, and only their workers are woken. The other listeners are reserves. When a seated listener has
no more room, it calls a reserve to its seat. One that fills up as soon as it is called has met a backlog,
so it calls two. Reserves also try the seats now and then, in case their holders have died.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from time import monotonic

from conveyor_pg._notify.sleep_locks import Sleeper
from conveyor_pg._ops import Op, statement

_ON_WATCH = 2  # of one listener's workers of one kind
_GRACE = 0.05  # A worker that is full keeps its seat for this long, as its job may be quick.
_CALL_SECONDS = 0.25
_RECHECK = 2.0
_STUCK_AFTER = (
    0.5  # A worker that takes this long to answer may have a handler that blocks its loop.
)


class Candidate:
    """One worker, as the watch sees it. The worker's thread calls `after_fetch`."""

    def __init__(
        self, kind: str, sleepers: list[Sleeper], is_paused: Callable[[], bool], polls_often: bool
    ) -> None:
        self.kind, self.sleepers, self.polls_often = kind, sleepers, polls_often
        self.is_paused = is_paused
        self.on_change: Callable[[], None] = lambda: None  # asks the listener for a round
        self.has_room = self.has_met_backlog = False
        self.woken_at = math.inf  # when it was first woken since its last fetch

    def after_fetch(self, free_now: int, free_before: int) -> None:
        was_stuck, self.woken_at = self.is_stuck, math.inf
        has_room = free_now > 0 and not self.is_paused()
        if has_room != self.has_room or was_stuck:
            self.has_room, self.has_met_backlog = has_room, not has_room and free_before > 1
            self.on_change()

    def on_wake(self) -> None:
        self.woken_at = min(self.woken_at, monotonic())

    @property
    def is_stuck(self) -> bool:
        return monotonic() - self.woken_at > _STUCK_AFTER


class _Post:
    """One listener's part in the watch for one kind."""

    def __init__(self) -> None:
        self.has_joined = False
        self.seat: int | None = None
        self.try_at = self.called_until = 0.0
        self.owes_a_call = False
        self.leave_at = math.inf
        self.on_watch: list[Candidate] = []


class Watch:
    """One listening connection's seats, and which of its workers are on watch."""

    def __init__(self, candidates: Callable[[], Iterable[Candidate]]) -> None:
        self._candidates = candidates
        self._posts: defaultdict[str, _Post] = defaultdict(_Post)
        self._sleepers: dict[Sleeper, None] = {}

    def sleepers(self) -> Collection[Sleeper]:
        """Those that notifications wake."""
        return self._sleepers

    @property
    def is_all_in_reserve(self) -> bool:
        posts = self._posts.values()
        return bool(posts) and all(post.has_joined and not post.on_watch for post in posts)

    def on_call(self, kind: str) -> None:
        post = self._posts[kind]
        post.try_at, post.called_until, post.owes_a_call = 0, monotonic() + _CALL_SECONDS, True

    def on_work(self, queue_name: str, may_be_backlog: bool) -> bool:
        """Returns whether `update` must run, to pass the news on."""
        must_pass_on = False
        for post in self._posts.values():
            if any(s.queue_name == queue_name for each in post.on_watch for s in each.sleepers):
                if may_be_backlog:
                    post.called_until = monotonic() + _CALL_SECONDS
                if post.leave_at < math.inf:
                    post.leave_at, must_pass_on = 0, True
        return must_pass_on

    def update(self) -> Op[float]:
        """Returns when to call it again."""
        by_kind: dict[str, list[Candidate]] = {kind: [] for kind in self._posts}
        for candidate in self._candidates():
            by_kind.setdefault(candidate.kind, []).append(candidate)
        for kind, candidates in by_kind.items():
            post = self._posts[kind]
            if ready := [each for each in candidates if each.has_room and not each.is_stuck]:
                yield from self._join(kind, post, ready)
            else:
                yield from self._leave(kind, post, candidates)
        self._list_sleepers()
        return min(map(_due_at, self._posts.values()), default=math.inf)

    def _list_sleepers(self) -> None:
        """A worker that one queue keeps full must still hear of the others, to give them their share."""
        on_watch = [each for post in self._posts.values() for each in post.on_watch]
        full = [each for each in self._candidates() if not (each.has_room or each.is_paused())]
        sleepers = [s for each in on_watch for s in each.sleepers]
        sleepers += [s for each in full for s in each.sleepers if s.is_asleep]
        for sleeper in sleepers:
            if sleeper not in self._sleepers:  # It has not been told of the latest jobs.
                sleeper.is_caught_up = False
        self._sleepers = dict.fromkeys(sleepers)

    def _join(self, kind: str, post: _Post, ready: list[Candidate]) -> Op[None]:
        post.leave_at, post.owes_a_call = math.inf, False
        if post.seat is None and monotonic() >= post.try_at:
            is_new, post.has_joined = not post.has_joined, True
            post.try_at = monotonic() + _RECHECK
            [(post.seat,)] = yield statement("sessions/join_watch", kind=kind, is_new=is_new)
        if post.seat is None and monotonic() >= post.called_until:
            post.on_watch = []
            return
        post.on_watch = [each for each in post.on_watch if each in ready]
        for candidate in ready:
            if len(post.on_watch) < _ON_WATCH and candidate not in post.on_watch:
                post.on_watch.append(candidate)

    def _leave(self, kind: str, post: _Post, candidates: list[Candidate]) -> Op[None]:
        now = monotonic()
        post.on_watch = [each for each in post.on_watch if each in candidates]
        is_backlog = now < post.called_until or any(c.has_met_backlog for c in post.on_watch)
        if post.seat and post.on_watch and not is_backlog:
            post.leave_at = min(post.leave_at, now + _GRACE)
            if now < post.leave_at:
                return
        del self._posts[kind]
        if post.seat or post.on_watch or post.owes_a_call:
            calls = 2 if is_backlog and post.on_watch else 1
        else:
            calls = 0
        if post.has_joined or calls:
            yield statement(
                "sessions/leave_watch",
                kind=kind,
                has_joined=post.has_joined,
                seat=post.seat,
                calls=calls,
            )


def _due_at(post: _Post) -> float:
    return post.leave_at if post.seat else post.try_at
