"""A proxy that makes a server on this machine seem distant.

python -m benchmarks.distance PORT

It prints its own port, and relays at full speed until it reads a line with a number of seconds.
From then on it holds whatever the server sends for that long. It ends when its input closes.
Holding one direction for the whole round trip takes half the timers of holding both.
"""

import select
import selectors
import socket
import sys
from collections import deque
from time import perf_counter, sleep


def relay(port):
    listener, watched = socket.create_server(("127.0.0.1", 0)), selectors.DefaultSelector()
    watched.register(listener, selectors.EVENT_READ)
    watched.register(sys.stdin, selectors.EVENT_READ)
    print(listener.getsockname()[1], flush=True)
    held, delay = deque(), 0
    while True:
        if held:  # The selector's own timeout is in whole milliseconds, which is too coarse.
            select.select([watched], [], [], max(0, held[0][0] - perf_counter()))
        for key, _ in watched.select(0 if held else None):
            if key.fileobj is listener:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for source, sink in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    watched.register(source, selectors.EVENT_READ, (sink, source is server))
            elif key.fileobj is sys.stdin:
                if not (line := sys.stdin.readline()):
                    sleep(1)  # Its clients are ended first, so that they log no lost connection.
                    return
                delay = float(line)
            else:
                sink, is_reply = key.data
                if not (data := _receive(key.fileobj)):
                    watched.unregister(key.fileobj)
                if is_reply:
                    held.append((perf_counter() + delay, sink, data))
                else:
                    _send(sink, data)
        while held and held[0][0] <= perf_counter():
            _send(*held.popleft()[1:])


def _receive(source):
    try:
        return source.recv(65536)
    except OSError:
        return b""


def _send(sink, data):
    """No data means that the other end has closed."""
    try:
        if data:
            sink.sendall(data)
        else:
            sink.shutdown(socket.SHUT_RDWR)
    except OSError:
        return


if __name__ == "__main__":
    relay(int(sys.argv[1]))
