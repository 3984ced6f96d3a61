"""An operator's calls across several databases, which here share one server.

python -m benchmarks.shards URL operate ARGUMENTS_AS_JSON
"""

import json
import os
import statistics
import sys
import time
from contextlib import ExitStack

from conveyor_pg import Queue, Shards, Store, migrate
from conveyor_pg.testing.fixtures import new_database

SCENARIOS = {f"shards: {count} databases": ("operate", {"count": count}) for count in (2, 20)}


def operate(url, count, rounds=50):
    """The median time of each call, once every shard has a connection."""
    with ExitStack() as stack:
        urls = [stack.enter_context(new_database(url)) for _ in range(count)]
        shards = stack.enter_context(Shards(*map(Store, urls)))
        for each, store in zip(urls, shards.stores.values(), strict=True):
            migrate(each)
            Queue("q", store=store).add("job")
        calls = [shards.pause, shards.wait_until_idle, shards.get_status, shards.resume]
        times = {call: [] for call in calls}
        for call in calls * rounds:
            started = time.perf_counter()
            call("q")
            times[call].append(time.perf_counter() - started)
    return {f"{call.__name__} ms": 1000 * statistics.median(times[call]) for call in calls}


if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
