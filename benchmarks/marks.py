"""A handler for other processes. It notes the time of one job in a hundred, in a file."""

import os
import time

VARIABLE = "BENCHMARK_MARKS"
EVERY = 100


def mark(data):
    if data["n"] % EVERY == 0:
        with open(os.environ[VARIABLE], "a") as file:  # noqa: PTH123
            file.write(f"{time.monotonic()}\n")
