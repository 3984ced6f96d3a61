"""Keeps leases alive while a handler holds the GIL, when no thread of this process can run.

A small child process hears from the heartbeat at every beat. If the beats stop while this process
is neither dead nor stopped, the child renews the leases in its place. Until then it holds no
connection.
"""

import json
import logging
import os
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

from conveyor_pg._db.session import Preamble, split_role
from conveyor_pg._ops import Statement

logger = logging.getLogger("conveyor_pg.worker")

_SCRIPT = Path(__file__).with_name("process.py")


class Standby:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._has_warned = False

    def beat(self, params: dict[str, Any], renewal: Statement, interval: float) -> None:
        """Tells the child that the heartbeat is running, and what to do if it stops."""
        params, role = split_role(params)
        orders = {
            "path": list(map(str, sys.path)),
            "params": params,  # They go through a pipe, where no other process can read them.
            "preamble": Preamble(role).before(renewal.sql),
            "sql": renewal.sql,
            "arguments": renewal.params,
            "interval": interval,
        }
        try:
            if self._child is None or self._child.poll() is not None:
                self.close()
                self._child = _start()
            assert self._child.stdin is not None
            self._child.stdin.write(json.dumps(orders).encode() + b"\n")
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "the standby heartbeat is not running, so a handler that holds the GIL for "
                    "longer than `lease` will lose its job: %s",
                    error,
                )

    def close(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            child.kill()
            with suppress(OSError):
                child.communicate()


def find_python() -> Path:
    python = Path(sys.executable)
    if not python.name.startswith("python"):  # It is a program that embeds Python, such as uWSGI.
        version = sysconfig.get_config_var("LDVERSION")
        python = Path(sys.base_exec_prefix, "bin", f"python{version}")
    return python


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [find_python(), "-S", "-P", _SCRIPT, str(os.getpid())],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the worker, which may still have jobs to finish.
    )
