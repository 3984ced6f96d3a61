"""Shares a worker's slots among several queues, by strict preference or by weight.

A fetch offers the free slots to queues in order, and stops when they are full. A queue that leaves
some unfilled rests, as a worker of that queue alone would, and costs nothing until it is woken or due.
Like `pacing`, this reads no clock and does no I/O.
"""

import heapq
from collections.abc import Collection, Sequence
from operator import attrgetter

from conveyor_pg._ops.claim import Answer, Ask, Outcome, ask_for
from conveyor_pg.worker.pacing import CURSOR_LIFETIME
from conveyor_pg.worker.source import Reply, Source

# A queue whose jobs end this soon gets every free slot on its turn, since one claim costs less than many.
_QUICK = 0.1
# A notification can be late, so the resting queues that are preferred get one look this often, between them.
_SECOND_LOOK = 0.01
# No more are offered slots at once, unless they must be looked at anyway.
_MOST_OFFERS = 8


class _Member:
    def __init__(self, source: Source, weight: int) -> None:
        self.source, self.step = source, 1 / weight
        self.next_turn = self.step
        """Rises by `step` for each slot that it fills. The lowest goes first."""
        self.may_have_jobs = False
        self.is_due = False
        self.looked_at = 0.0
        self.is_quick = False
        self.timed: tuple[int, float] | None = None  # one running job's id, and when it was claimed


class Rotation:
    def __init__(self, sources: Sequence[Source], weights: Sequence[int] | None) -> None:
        """Without `weights`, an earlier queue is always preferred."""
        self._is_strict = weights is None
        self._members = list(map(_Member, sources, weights or [1] * len(sources)))
        self._asked: list[_Member] = []
        self._now_serving = 0.0
        self._has_more_to_offer = False

    def plan(
        self, now: float, slots: int, outcomes: list[Outcome], settled: Collection[str]
    ) -> list[Ask]:
        """`settled` names the queues that `outcomes` come from."""
        line = self._line_up(now, slots, outcomes, settled)
        shares = self._share_out(now, slots, line)
        self._asked, asks, is_line_broken = [], [], False
        for place, (member, share) in enumerate(zip(line, shares, strict=True)):
            source = member.source
            has_outcomes = source.name in settled
            is_near_front = slots and (place < _MOST_OFFERS or 0 < share < slots)
            if not (is_near_front or member.is_due or has_outcomes):
                is_line_broken = True  # No queue behind this one may go before it.
                continue
            cursor = source.pacing.before_fetch(now)
            is_stale = cursor is None and now - member.looked_at > CURSOR_LIFETIME
            looks = member.is_due or (
                is_stale and (has_outcomes or place == 0 or 0 < share < slots)
            )
            if looks:
                member.looked_at = now
            share = 0 if is_line_broken else max(share, 1)
            asks.append(
                ask_for(source.name, share, cursor, source.pacing.turns, has_outcomes, looks)
            )
            self._asked.append(member)
        return asks

    def record(self, now: float, slots: int, answers: list[Answer]) -> list[Reply]:
        replies = []
        for answer in answers:
            member, fetched = self._asked[answer.place], answer.fetched
            slots -= answer.filled
            member.next_turn += answer.filled * member.step
            could_not_tell = fetched.claims is None or fetched.throttled_for == 0
            member.may_have_jobs = answer.filled == answer.offered or could_not_tell
            if could_not_tell:
                slots = 0  # Pacing says when to try again.
            member.source.has_changed |= fetched.has_expired_backlog
            if fetched.claims and member.timed is None:
                member.timed = fetched.claims[0].id, now
            replies.append(Reply(member.source, answer.offered, fetched))
        waiting = [each.next_turn - each.step for each in self._members if each.may_have_jobs]
        self._now_serving = min(waiting) if waiting else max(map(_last_turn, self._members))
        self._has_more_to_offer = slots > 0 and bool(waiting)
        return replies

    @property
    def due_at(self) -> float:
        if self._has_more_to_offer:
            return 0
        return min([member.source.due_at for member in self._members])

    def _line_up(
        self, now: float, slots: int, outcomes: list[Outcome], settled: Collection[str]
    ) -> list[_Member]:
        """The queues that may have a job to start, the most deserving first."""
        line = []
        for member in self._members:
            source = member.source
            member.is_due, source.has_changed = source.has_changed or now >= source.due_at, False
            if source.name in settled:
                member.is_due |= not member.may_have_jobs  # A job that ends can let another start.
                if member.timed and any(each.id == member.timed[0] for each in outcomes):
                    member.is_quick, member.timed = now - member.timed[1] < _QUICK, None
            if member.is_due and not member.may_have_jobs:  # It saves up no turns while it rests.
                member.next_turn = max(member.next_turn, self._now_serving + member.step)
            if member.is_due or member.may_have_jobs:
                line.append(member)
        if not self._is_strict:
            return sorted(line, key=_next_turn)
        if not (slots and line):
            return line
        ahead = self._members[: self._members.index(line[-1]) + 1]
        interval = _SECOND_LOOK * (len(ahead) - len(line))
        for member in ahead:
            member.is_due |= not member.may_have_jobs and now - member.looked_at >= interval
        return [member for member in ahead if member.is_due or member.may_have_jobs]

    def _share_out(self, now: float, slots: int, line: list[_Member]) -> list[int]:
        """The most slots that each queue in the line should fill."""
        if self._is_strict or slots < 2 or len(line) < 2 or _is_quick(line[0], now):
            return [slots] * len(line)
        shares = [0] * len(line)
        turns = [(member.next_turn, place) for place, member in enumerate(line)]
        for _ in range(slots):
            turn, place = turns[0]
            shares[place] += 1
            heapq.heapreplace(turns, (turn + line[place].step, place))
        return shares


def _is_quick(member: _Member, now: float) -> bool:
    return member.is_quick and (member.timed is None or now - member.timed[1] < _QUICK)


def _last_turn(member: _Member) -> float:
    return member.next_turn - member.step


_next_turn = attrgetter("next_turn")
