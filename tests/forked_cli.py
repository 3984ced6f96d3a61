"""Runs the command line in a process that is forked from one which has already imported it.

The tests run it hundreds of times, and a new interpreter would spend most of its time on imports.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

STREAMS = ("stdin", "stdout", "stderr")


class ForkedCli:
    def __init__(self):
        self._idle, self._servers = [], []

    def run(self, arguments, env, cwd, stdin):
        server = self._take_server(env)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "stdin").write_text(stdin, "utf-8")
            request = [[str(each) for each in arguments], env, str(cwd), folder]
            print(json.dumps(request), file=server.stdin, flush=True)
            code = int(server.stdout.readline())
            printed = [Path(folder, stream).read_text("utf-8") for stream in STREAMS[1:]]
        self._idle.append(server)
        return subprocess.CompletedProcess(arguments, code, *printed)

    def _take_server(self, env):
        """Each runs one command at a time, and a test may run several from its threads."""
        try:
            return self._idle.pop()
        except IndexError:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [sys.executable, "-P", __file__]
            self._servers.append(server := subprocess.Popen(command, env=env, **pipes))
            return server

    def close(self):
        for server in self._servers:
            server.communicate()


def serve():
    """Returns, in each child, its arguments."""
    for line in os.fdopen(os.dup(0)):
        arguments, env, cwd, folder = json.loads(line)
        if child := os.fork():
            os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            continue
        for descriptor, stream in enumerate(STREAMS):
            os.dup2(os.open(Path(folder, stream), os.O_RDWR | os.O_CREAT), descriptor)
        os.environ.clear()
        os.environ.update(env)
        os.chdir(cwd)
        sys.path.insert(0, cwd)
        signal.alarm(150)
        return arguments
    sys.exit()


if __name__ == "__main__":
    from conveyor_pg.cli import main

    gc.freeze()
    sys.argv = ["conveyor-pg", *serve()]
    main()
