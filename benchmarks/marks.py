"""Handlers for other processes. They note the time of a call in a file."""

import os
import random
import time

VARIABLE = "BENCHMARK_MARKS"
MODE = "BENCHMARK_MODE"  # With "each" or "busy", `handle` notes every job, and not one in EVERY.
EVERY = 100


def busy_seconds():
    """How long a handler waits in the race with a distant server."""
    return random.randint(5, 15) / 1000


def _note():
    now = time.monotonic()
    file = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND)
    os.write(file, f"{now}\n".encode())
    os.close(file)


def mark(data):
    if data["n"] % EVERY == 0:
        _note()


def handle(data):
    if not (mode := os.environ.get(MODE)):
        mark(data)
        return
    _note()
    if mode == "busy":
        time.sleep(busy_seconds())
