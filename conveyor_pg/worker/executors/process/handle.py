"""One child process, as its worker sees it: started, spoken to, killed and reaped."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil

from conveyor_pg.worker.executors.process.channel import FromChild, Socket
from conveyor_pg.worker.standby import find_python

_BOOT = Path(__file__).with_name("boot.py")
_STACK_BYTES = 65536
_FLAGS = {"optimize": "O", "dont_write_bytecode": "B", "no_user_site": "s", "bytes_warning": "b"}

_lifelines: set[int] = set()


class Handle:
    def __init__(
        self, on_message: Callable[[FromChild], None], on_exit: Callable[[], None]
    ) -> None:
        """`on_exit` comes after the last message, once the child is reaped and its group killed."""
        self._on_message, self._on_exit = on_message, on_exit
        self._loop = asyncio.get_running_loop()
        self.is_killed = self._is_closed = False
        with ExitStack() as theirs, ExitStack() as ours:
            self.calls, self.control = _new_socket(ours, theirs), _new_socket(ours, theirs)
            watched, lifeline = os.pipe()
            _lifelines.add(lifeline)
            theirs.callback(os.close, watched)
            ours.callback(_cut, lifeline)
            passed = [self.calls.other_end.fileno(), self.control.other_end.fileno(), watched]
            self._process = subprocess.Popen(
                [*_interpreter(), _BOOT, json.dumps([passed, list(map(str, sys.path))])],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,  # It leads a group, which Ctrl-C does not reach.
            )
            self._resources = ours.pop_all()
        self.pid = self._process.pid
        self._status: psutil.Process | None = None
        self._stack = b""
        self.calls.listen(self._read)
        self.control.listen(self._read_stack)

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal, and None while it runs."""
        return self._process.poll()

    def measure_memory(self) -> int:
        try:
            self._status = self._status or psutil.Process(self.pid)
            return int(self._status.memory_info().rss)
        except psutil.Error:
            return 0

    def has_started_others(self) -> bool:
        for pid in psutil.pids():
            with suppress(OSError):
                if pid != self.pid and os.getpgid(pid) == self.pid:
                    return True
        return False

    def take_stack(self) -> str:
        """What the child has written of its stack since this was last called."""
        self._read_stack()
        stack, self._stack = self._stack, b""
        return stack.decode(errors="replace")

    def kill(self) -> None:
        if not self.is_killed:
            self.is_killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self.calls.stop_listening()
            self._loop.call_soon(self._reap, 0.001)

    def close(self) -> None:
        """Kills it if need be, and reports nothing more."""
        self.kill()
        self._is_closed = True
        self._resources.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)

    def _read(self) -> bool:
        data = self.calls.receive()
        try:
            messages = self.calls.parse(data or b"")
        except msgspec.DecodeError:  # A handler has written to a descriptor that is not its own.
            data, messages = None, []
        if data is None:
            self.kill()
        for message in messages:
            self._on_message(message)
        return bool(data)

    def _read_stack(self) -> None:
        """A crash writes in tiny pieces, which would fill the socket and hang if they were left."""
        while data := self.control.receive():
            self._stack = (self._stack + data)[-_STACK_BYTES:]
        if data is None:
            self.control.stop_listening()

    def _reap(self, wait: float) -> None:
        if self._is_closed:
            return
        if self.exit_code is None or not self._reap_orphans():
            self._loop.call_later(wait, self._reap, min(2 * wait, 0.1))
            return
        while self._read():
            pass
        try:
            self._on_exit()
        finally:
            self.close()

    def _reap_orphans(self) -> bool:
        """A worker that is a container's first process inherits what its children started."""
        try:
            while os.waitpid(-self.pid, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return True
        return False


def _new_socket(ours: ExitStack, theirs: ExitStack) -> Socket:
    made = Socket()
    ours.callback(made.close)
    theirs.callback(made.other_end.close)
    return made


def _interpreter() -> list[str]:
    """This Python, with the options that change how a program behaves."""
    flags = "".join(letter * getattr(sys.flags, name) for name, letter in _FLAGS.items())
    options = [
        name if value is True else f"{name}={value}" for name, value in sys._xoptions.items()
    ]
    warnings = [f"-W{option}" for option in sys.warnoptions]
    return [str(find_python()), f"-P{flags}", *warnings, *(f"-X{option}" for option in options)]


def _cut(lifeline: int) -> None:
    if lifeline in _lifelines:
        _lifelines.remove(lifeline)
        os.close(lifeline)


def _after_fork() -> None:
    """A fork of the worker must not keep its children alive."""
    for lifeline in list(_lifelines):
        _cut(lifeline)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
