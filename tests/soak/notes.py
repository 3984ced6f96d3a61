"""Each process of the soak writes what it sees to a file of its own, one JSON array a line."""

import json
import os
from pathlib import Path

_file = Path(os.environ["SOAK_FOLDER"], f"{os.getpid()}.jsonl").open("a", buffering=1)  # noqa: SIM115


def write(*fields):
    _file.write(json.dumps(fields) + "\n")
