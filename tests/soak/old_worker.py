"""A worker process of release 0.1."""

import conveyor_pg
from conveyor_pg import Store, Worker
from tests.soak.handler import LEASE, handle

assert not hasattr(conveyor_pg, "Batch"), f"{conveyor_pg.__file__} is not release 0.1"
worker = Worker("soak", handle, store=Store(), concurrency=50, lease=LEASE)
