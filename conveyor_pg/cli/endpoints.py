"""A small HTTP server for probes and scrapes. It has its own threads, so no worker can block it."""

import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

import click

from conveyor_pg import ConveyorError, InvalidValue
from conveyor_pg.cli.app import Command

logger = logging.getLogger("conveyor_pg")


class Response(NamedTuple):
    status: HTTPStatus
    text: str
    content_type: str = "text/plain; charset=utf-8"


Pages = Mapping[str, Callable[[], Response]]


def address_options(purpose: str) -> Callable[[Command], Command]:
    port = click.option("--port", type=click.IntRange(0, 65535), help=f"{purpose} 0 picks a port.")
    host = click.option("--host", default="127.0.0.1", show_default=True, help="With --port.")
    return lambda command: port(host(command))


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket, and its URL."""
    if not host:  # An unset shell variable gives this, and it would mean every interface.
        raise InvalidValue("--host is empty: give an address, or 0.0.0.0 for all of them")
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError means a name that cannot be encoded.
        why = getattr(error, "strerror", None) or error
        raise ConveyorError(
            f"cannot listen on {host!r}, port {port}: {why}. Choose another --host or --port"
        ) from None
    return listener, f"http://{shown}:{listener.getsockname()[1]}"


@contextmanager
def serving(pages: Pages, host: str, port: int) -> Iterator[None]:
    listener, url = listen(host, port)
    with _Server(pages, listener) as server:
        threading.Thread(
            target=server.serve_forever, args=(0.1,), name="conveyor-http", daemon=True
        ).start()
        try:
            click.echo(f"Serving {', '.join(pages)} on {url}", err=True)
            yield
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):  # HTTPServer would wait on DNS at start-up.
    daemon_threads = True

    def __init__(self, pages: Pages, listener: socket.socket) -> None:
        super().__init__(listener.getsockname(), _Request, bind_and_activate=False)
        self.socket.close()
        self.pages, self.socket = pages, listener

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client that gave up
            logger.exception("an HTTP request failed")


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        self.wfile.write(self._send_headers())

    def do_HEAD(self) -> None:
        self._send_headers()

    def _send_headers(self) -> bytes:
        pages = self.server.pages
        page = pages.get(self.path.partition("?")[0])
        response = page() if page else Response(HTTPStatus.NOT_FOUND, f"try {', '.join(pages)}\n")
        body = response.text.encode()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def version_string(self) -> str:
        return "conveyor-pg"

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, because a probe every few seconds would drown the log."""
