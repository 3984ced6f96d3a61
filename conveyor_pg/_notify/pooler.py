"""Finds out whether a connection can LISTEN, which it cannot behind a transaction pooler."""

import secrets
from contextlib import suppress

import psycopg

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._ops import Statement

GET_PID = Statement("select pg_backend_pid()", {})


async def has_own_session(connection: DedicatedConnection, other: DedicatedConnection) -> bool:
    """Whether a connection keeps one server session. `other` goes the same way, and is closed."""
    own = await connection.execute(GET_PID)
    if connection.raw is not None and own == [(connection.raw.info.backend_pid,)]:
        return True
    # Any proxy hides the backend's pid. Only a transaction pooler also moves a client between
    # backends, or lends one backend to two clients. To see either is quick and leaves no state
    # behind. But a pooler may do neither for a while, so only a notification is proof.
    try:
        for _ in range(3):
            pids = [await each.execute(GET_PID) for each in (other, connection, connection)]
            if pids[0] == own or pids[1:] != [own, own]:
                return False
        return await hears_while_idle(connection, other)
    finally:
        other.close()


async def hears_while_idle(listener: DedicatedConnection, sender: DedicatedConnection) -> bool:
    """Whether a notification from `sender` reaches `listener` between two of its statements."""
    channel, has_heard = f"conveyor_pg_probe_{secrets.token_hex(8)}", False
    await listener.execute(Statement(f"listen {channel}", {}))
    await sender.execute(Statement(f"notify {channel}", {}))
    assert listener.raw is not None
    with suppress(psycopg.OperationalError):  # The next statement reports a lost connection.
        async for notify in listener.raw.notifies(timeout=listener.deadline, stop_after=1):
            has_heard |= notify.channel == channel
    await listener.execute(Statement(f"unlisten {channel}", {}))
    return has_heard
