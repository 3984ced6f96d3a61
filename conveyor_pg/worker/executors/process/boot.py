"""A child's first lines. They are run as a script, before anything slow is imported."""

import fcntl
import json
import os
import select
import signal
import sys


def die_with_the_worker(lifeline: int) -> None:
    """Has this process group killed when the worker's end of a pipe closes, however it ended.

    No thread of ours takes part, so it works while a handler is stuck in C with the GIL.
    """
    group = os.getpid()
    if hasattr(fcntl, "F_SETSIG"):  # On Linux, the kernel sends the signal.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        closed = select.poll()
        closed.register(lifeline)
        if closed.poll(0):
            os._exit(1)
    elif os.fork() == 0:  # Elsewhere, a small process waits beside the group.
        try:
            os.setpgid(0, 0)
            os.dup2(lifeline, 0)
            os.closerange(1, lifeline + 1024)
            os.read(0, 1)
            os.killpg(group, signal.SIGKILL)
        finally:
            os._exit(0)


if __name__ == "__main__":
    descriptors, sys.path[:] = json.loads(sys.argv[1])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
        os.set_blocking(descriptor, True)
    die_with_the_worker(descriptors.pop())
    sys.modules["__main__"].__dict__.pop("__file__")  # Or multiprocessing would run this again.
    __import__("conveyor_pg.worker.child", fromlist=["main"]).main(*descriptors)
