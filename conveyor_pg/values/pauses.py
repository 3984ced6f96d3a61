"""Pauses as values. In all of them, None for a queue, a job name or a group means all of them."""

import getpass
import socket
from datetime import datetime, timedelta
from functools import cache
from typing import Literal

import msgspec

from conveyor_pg._display import quoted
from conveyor_pg.values.target import Target

OfGroups = Literal["none", "people", "all"]


@cache
def this_user() -> str:
    """The actor that the history records when the caller gives none."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


class _WithGroup(msgspec.Struct, frozen=True, kw_only=True):
    """A keyword-only field comes last in every subclass, after the fields that they add."""

    group: str | None = None


class Pause(_WithGroup, frozen=True):
    """One hold on one target."""

    queue_name: str | None
    job_name: str | None
    hold: str
    reason: str | None
    paused_by: str
    paused_at: datetime
    expires_at: datetime | None

    def covers(
        self, queue_name: str | None, job_name: str | None, group: str | None = None
    ) -> bool:
        """Whether this pause holds every job of that target."""
        return Target.of(self).covers(Target(queue_name, job_name, group))

    @property
    def resume_command(self) -> str:
        """The shell command that lifts this pause."""
        return Target.of(self).resume_command(self.hold)

    def __str__(self) -> str:
        until = f" until {self.expires_at:%Y-%m-%d %H:%M:%S %Z}" if self.expires_at else ""
        reason = f": {quoted(self.reason)}" if self.reason else ""
        return (
            f"{Target.of(self)}, paused by {quoted(self.paused_by)} "
            f"under hold {quoted(self.hold)}{until}{reason}"
        )


class _WithEstimate(Pause, frozen=True, kw_only=True):
    is_estimate: bool = False
    """Whether `held` comes from a sample, which only `get_status(exact=False)` allows."""


class PauseStatus(_WithEstimate, frozen=True):
    """A pause, with the waiting jobs that it holds and the covered jobs that still run."""

    age: timedelta
    held: int
    running: int


class GroupPauseStatus(PauseStatus, frozen=True):
    """A pause of one group, with what it holds."""

    failed_job_id: int | None
    """The failed ordered job that made this pause, if one did."""


class Resumed(msgspec.Struct, frozen=True):
    """What a resume lifted, and the pauses that still hold some or all of those jobs.

    After the resume of a queue or a name, `remaining` has at most ten pauses of groups.
    """

    lifted: list[Pause]
    remaining: list[Pause]


class PauseChange(msgspec.Struct, frozen=True):
    """One entry of the pause history."""

    queue_name: str | None
    job_name: str | None
    id: int
    happened_at: datetime
    action: Literal["paused", "changed", "resumed", "expired", "limit", "ramp", "canary", "breaker"]
    hold: str | None
    worker_id: str | None
    """Set when one worker was paused or resumed, rather than jobs."""
    reason: str | None
    expires_at: datetime | None
    actor: str | None
    db_role: str
    still_held: bool
    """Whether some pause covered the target after this change."""
    detail: str | None
    """What was set, if this entry is about a limit, a ramp, a canary or a breaker."""
    group: str | None = None
    """Set if the entry is about one group, or "__all__" for the default limit of each."""
