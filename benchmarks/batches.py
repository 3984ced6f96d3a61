"""Batch handlers and lifo, beside plain handlers.

python -m benchmarks.batches URL SCENARIO ARGUMENTS_AS_JSON
"""

import json
import os
import sys

from benchmarks.groups import fill, settle, spread
from benchmarks.scenarios import SECONDS, Counting
from conveyor_pg import Batch, migrate


class CountingBatches(Counting):
    def __init__(self, url, concurrency, size, wait):
        async def handle_all(jobs):
            self.count += len(jobs)

        self.handle = {"job": Batch(handle_all, size=size, wait=wait)}
        super().__init__(url, concurrency)


def drain(url, concurrency, size=None, wait=0, groups=0, lifo=False, jobs=300_000):
    fill(url, jobs, spread(groups))
    settle(url)
    if size is None:
        counting = Counting(url, concurrency, lifo=lifo)
    else:
        counting = CountingBatches(url, concurrency, size, wait)
    with counting.worker:
        return {"jobs/s": counting.rate(SECONDS, jobs * 0.99)}


SCENARIOS = {
    f"batches: {title}": ("drain", arguments)
    for title, arguments in {
        "none, concurrency 100": {"concurrency": 100},
        "of 64, concurrency 1": {"concurrency": 1, "size": 64},
        "of 64, concurrency 4": {"concurrency": 4, "size": 64},
        "of 64 with a wait, concurrency 4": {"concurrency": 4, "size": 64, "wait": 0.2},
        "of 64 in 1,000 groups, concurrency 4": {"concurrency": 4, "size": 64, "groups": 1000},
        "none, lifo, concurrency 100": {"concurrency": 100, "lifo": True},
    }.items()
}

if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
