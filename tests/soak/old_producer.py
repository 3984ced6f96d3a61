"""A producer process of release 0.1. Each line on stdin is its new quota, and it stops at the end."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import conveyor_pg
from conveyor_pg import Store
from tests.soak.notes import write
from tests.soak.producer import Producer

assert not hasattr(conveyor_pg, "Batch"), f"{conveyor_pg.__file__} is not release 0.1"
quota, is_over = 0, threading.Event()
with Store() as store, ThreadPoolExecutor() as threads:
    producer = Producer(store, sys.argv[1], write, lambda: producer.count < quota)
    producing = threads.submit(producer.run, is_over)
    for line in sys.stdin:
        quota = float(line)
    is_over.set()
    producing.result()
