"""One worker over several queues, beside the same worker over one.

python -m benchmarks.queues URL drain ARGUMENTS_AS_JSON
"""

import json
import os
import sys

from benchmarks.scenarios import SECONDS, Counting, fill, settle
from conveyor_pg import Store, Worker, migrate


def drain(url, busy=1, idle=0, weighted=True, concurrency=10, jobs=200_000):
    """In a strict list, the idle queues come first, where they cost the most."""
    fill(url, jobs, queue=f"'busy-' || n % {busy}")
    settle(url)
    names = [f"idle-{n}" for n in range(idle)] + [f"busy-{n}" for n in range(busy)]
    counting = Counting(url, concurrency)
    queues = dict.fromkeys(names, 1) if weighted else names
    with Worker(queues, counting.handle, store=Store(url), concurrency=concurrency):
        return {"jobs/s": counting.rate(SECONDS, jobs * 0.99)}


SCENARIOS = {
    f"queues, concurrency {concurrency}: {title}": (
        "drain",
        {"concurrency": concurrency, **arguments},
    )
    for concurrency in (1, 10, 100)
    for title, arguments in {
        "one": {},
        "ten busy, by weight": {"busy": 10},
        "ten busy, strict": {"busy": 10, "weighted": False},
        "one busy and nine idle, by weight": {"idle": 9},
        "one busy and nine idle, strict": {"idle": 9, "weighted": False},
    }.items()
}

if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
