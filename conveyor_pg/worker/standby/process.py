"""The standby's child process. It is run as a script, and imports psycopg only when it must act."""

import json
import os
import signal
import sys
import threading
from queue import Empty, SimpleQueue
from typing import Any

_SHORT_INTERVAL = 1.0  # With beats closer together than this, there would be no time to import.
# A pooler makes up the pid that it gives a client, so there this sets nothing.
_STAY_CONNECTED = (
    "select set_config('idle_session_timeout', '0', false) where pg_backend_pid() = %s"
)


def main(worker_pid: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    beats: SimpleQueue[dict[str, Any]] = SimpleQueue()
    threading.Thread(target=_read_beats, args=(beats,), daemon=True).start()
    orders = beats.get()
    sys.path[:] = orders["path"]
    if orders["interval"] < _SHORT_INTERVAL:
        import psycopg  # noqa: F401
    connection = None
    while True:
        try:
            orders = beats.get(timeout=1.5 * orders["interval"])
        except Empty:
            if _is_running(worker_pid):
                connection = _renew(connection, orders)
        else:
            if connection is not None:
                connection.close()
                connection = None


def _read_beats(beats: SimpleQueue[dict[str, Any]]) -> None:
    try:
        for line in sys.stdin.buffer:
            beats.put(json.loads(line))
    finally:
        os._exit(0)


def _is_running(worker_pid: int) -> bool:
    import psutil

    # A process that the worker forked may keep our pipe open after the worker has died.
    worker = next((each for each in psutil.Process().parents() if each.pid == worker_pid), None)
    if worker is None:
        os._exit(0)
    try:
        return worker.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def _renew(connection: Any, orders: dict[str, Any]) -> Any:
    """Returns the connection for next time. It is kept, as its password may be a short-lived token."""
    import psycopg

    for _ in range(2):  # If a new connection fails too, it tries again after the next silence.
        try:
            if connection is None:
                connection = psycopg.connect(
                    **orders["params"], autocommit=True, prepare_threshold=None
                )
                connection.execute(_STAY_CONNECTED, [connection.info.backend_pid])
            with connection.pipeline():
                for statement in orders["preamble"]:
                    connection.execute(statement)
                connection.execute(orders["sql"], orders["arguments"])
            break
        except psycopg.Error:
            if connection is not None:
                connection.close()
                connection = None
    return connection


if __name__ == "__main__":
    main(int(sys.argv[1]))
