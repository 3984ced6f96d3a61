"""The messages between a worker and a child, on two private socket pairs.

The child's main thread reads its calls from the first, so a job costs one write and one read each
way. Another thread reads the second, for what must arrive while a handler runs. All of the child's
messages go up the first. Up the second comes only text: the stack at a crash or at a stop.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import msgspec

from conveyor_pg._ops.claim import Claim, Outcome
from conveyor_pg.values.job import StopReason


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Start(Message):
    worker_id: str
    plan: bytes
    loggers: bytes


class Run(Message):
    number: int
    """Of this call. A message about an earlier one is ignored."""
    queue_name: str
    claims: list[Claim]
    details: bytes | None


class Stop(Message):
    number: int
    reasons: list[StopReason | None]


class Reply(Message):
    request: int
    body: bytes
    is_error: bool


class Ready(Message):
    pass


class CannotStart(Message):
    reason: str
    traceback: str


class Reported(Message):
    number: int
    place: int
    """Of the job, in its call."""
    progress: bytes | None
    line: str | None


class Logged(Message):
    record: bytes


class Request(Message):
    """The child waits for its `Reply`. Any number may be under way."""

    id: int
    number: int
    place: int
    kind: str
    body: bytes


class Done(Message):
    decisions: list[tuple[Outcome, bytes | None]]
    """For each job, what to record and the error behind it."""


FromChild = Done | Reported | Logged | Request | Ready | CannotStart

_HEADER = 8
_encode = msgspec.msgpack.Encoder().encode
_decode_from_child = msgspec.msgpack.Decoder(FromChild).decode
_decode_from_worker = msgspec.msgpack.Decoder(Start | Run | Stop | Reply).decode


def frame(message: Message) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_HEADER) + body


def read(stream: IO[bytes]) -> Any:
    """Blocks for the worker's next message. None means that there will be no more."""
    size = int.from_bytes(stream.read(_HEADER))
    return _decode_from_worker(stream.read(size)) if size else None


class Socket:
    """The worker's end of a pair. It never blocks the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, self.other_end = socket.socketpair()
        self._socket.setblocking(False)
        self._unsent, self._unread = bytearray(), bytearray()

    def listen(self, on_readable: Callable[[], object]) -> None:
        self._loop.add_reader(self._socket.fileno(), on_readable)

    def send(self, message: Message) -> bool:
        """Returns False if the child has gone."""
        data, sent = frame(message), 0
        if not self._unsent:
            try:
                if (sent := self._socket.send(data)) == len(data):
                    return True
            except BlockingIOError:
                pass
            except OSError:
                return False
            self._loop.add_writer(self._socket.fileno(), self._send_more)
        self._unsent += memoryview(data)[sent:]
        return True

    def receive(self) -> bytes | None:
        """What has arrived, which may be nothing. None means that the child has gone."""
        try:
            return self._socket.recv(65536) or None
        except BlockingIOError:
            return b""
        except OSError:
            return None

    def parse(self, data: bytes) -> list[FromChild]:
        """The messages that `data` completes."""
        unread, messages = self._unread, []
        unread += data
        while unread and len(unread) >= (end := _HEADER + int.from_bytes(unread[:_HEADER])):
            messages.append(_decode_from_child(unread[_HEADER:end]))
            del unread[:end]
        return messages

    def finish_sending(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def stop_listening(self) -> None:
        self._loop.remove_reader(self._socket.fileno())

    def close(self) -> None:
        self.stop_listening()
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()

    def _send_more(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            return
        except OSError:
            self._unsent.clear()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())
