"""Giving database roles their rights."""

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement


def grant(role: str, part: str) -> Op[None]:
    yield statement(
        "access/grant", role=_checks.text("role", role, 63), part=_checks.text("part", part, 63)
    )
