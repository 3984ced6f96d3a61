"""The standby's child process. It is run as a script, and imports psycopg only when it must act."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

_SHORT_INTERVAL = 1.0  # With beats closer together than this, there would be no time to import.


def main(worker_pid: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    beats: SimpleQueue[dict[str, Any]] = SimpleQueue()
    threading.Thread(target=_read_beats, args=(beats,), daemon=True).start()
    orders = beats.get()
    sys.path[:] = orders["path"]
    if orders["interval"] < _SHORT_INTERVAL:
        import psycopg  # noqa: F401
    while True:
        try:
            orders = beats.get(timeout=1.5 * orders["interval"])
        except Empty:
            _stand_in(worker_pid, orders)


def _read_beats(beats: SimpleQueue[dict[str, Any]]) -> None:
    try:
        for line in sys.stdin.buffer:
            beats.put(json.loads(line))
    finally:
        os._exit(0)


def _stand_in(worker_pid: int, orders: dict[str, Any]) -> None:
    import psutil
    import psycopg

    # A process that the worker forked may keep our pipe open after the worker has died.
    worker = next((each for each in psutil.Process().parents() if each.pid == worker_pid), None)
    if worker is None:
        os._exit(0)
    with suppress(psutil.Error, psycopg.Error):  # It tries again after the next silence.
        if worker.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            with psycopg.connect(**orders["params"], autocommit=True) as connection:
                connection.execute(orders["sql"], orders["arguments"])


if __name__ == "__main__":
    main(int(sys.argv[1]))
