"""Pauses as values. In all of them, None for a queue or a job name means all of them."""

import getpass
import shlex
import socket
from datetime import datetime, timedelta
from functools import cache
from typing import Literal

import msgspec


@cache
def this_user() -> str:
    """Who the history names unless it is told otherwise."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


def describe_target(queue_name: str | None, job_name: str | None) -> str:
    jobs = "every job" if job_name is None else repr(job_name)
    return f"{jobs} in " + ("every queue" if queue_name is None else f"queue {queue_name!r}")


def resume_command(queue_name: str | None, job_name: str | None, hold: str) -> str:
    options = [] if job_name is None else ["--job-name", job_name]
    options += [] if hold == "default" else ["--hold", hold]
    if queue_name is not None and queue_name.startswith("-"):
        return shlex.join(["conveyor-pg", "resume", *options, "--", queue_name])
    return shlex.join(["conveyor-pg", "resume", queue_name or "--all", *options])


class Pause(msgspec.Struct, frozen=True):
    """One hold on one target."""

    queue_name: str | None
    job_name: str | None
    hold: str
    reason: str | None
    paused_by: str
    paused_at: datetime
    expires_at: datetime | None

    def covers(self, queue_name: str | None, job_name: str | None) -> bool:
        """Whether this pause holds every job of that target."""
        return self.queue_name in (None, queue_name) and self.job_name in (None, job_name)

    @property
    def resume_command(self) -> str:
        """The shell command that lifts this pause."""
        return resume_command(self.queue_name, self.job_name, self.hold)

    def __str__(self) -> str:
        until = f" until {self.expires_at:%Y-%m-%d %H:%M:%S %Z}" if self.expires_at else ""
        reason = f": {self.reason!r}" if self.reason else ""
        return (
            f"{describe_target(self.queue_name, self.job_name)}, paused by {self.paused_by!r} "
            f"under hold {self.hold!r}{until}{reason}"
        )


class PauseStatus(Pause, frozen=True):
    """A pause, with the waiting jobs that it holds and the covered jobs that still run."""

    age: timedelta
    held: int
    running: int


class Resumed(msgspec.Struct, frozen=True):
    """What a resume lifted, and the pauses that still hold some or all of those jobs."""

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
    """Of a limit, a ramp, a canary or a breaker."""
