"""Runs the real release 0.1, in processes of its own, against a database that is being upgraded."""

import json
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg

from tests.support import ROOT, changed, environment, kill, run

RELEASE_COMMIT = "d613aa7"
PROGRAMS = Path(__file__).with_name("programs.py")
SLOTS = 4  # of each worker in programs.py


def export_release(folder):
    """Puts the release's tree in `folder`. False if this copy of the project has no history."""
    try:
        tree = ["git", "archive", RELEASE_COMMIT, "conveyor_pg", "migrations"]
        archive = subprocess.run(tree, cwd=ROOT, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return False
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return True


def migrate_with(release, url):
    done = run([sys.executable, "-m", "conveyor_pg", "migrate"], url, cwd=release)
    assert done.returncode == 0, done.stderr


@contextmanager
def open_reader(url):
    """A transaction that has read our tables and stays open, as pg_dump's does."""
    with psycopg.connect(url, application_name="a-report") as reader:
        reader.execute("set transaction isolation level repeatable read")
        reader.execute("select from conveyor.jobs, conveyor.worker_leases limit 1")
        yield reader


class Program:
    def __init__(self, name, code, env, cleanup):
        self._stderr = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = cleanup.enter_context(
            subprocess.Popen(
                [sys.executable, PROGRAMS, name],
                env=env | {"PYTHONPATH": str(code)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                text=True,
            )
        )
        cleanup.callback(kill, self._process)
        self._last = None
        assert Path(self.report()["code"]).is_relative_to(code)

    def report(self, command=""):
        """What it has done so far. Fails if it has met any error, or logged any warning."""
        if not self._process.stdin.closed:
            print(command, file=self._process.stdin, flush=True)
            self._read()
        return self._last

    def stop(self):
        self._process.stdin.close()
        self._read()
        assert self._process.wait(60) == 0

    def _read(self):
        line = self._process.stdout.readline()
        self._stderr.seek(0)
        assert not (stderr := self._stderr.read()), stderr
        self._last = json.loads(line)
        assert not self._last["errors"], "\n".join(self._last["errors"][:5])


class Fleet(ExitStack):
    """A producer and a worker of the release, whose roles have only what the release granted."""

    def __init__(self, release, url):
        super().__init__()
        self._release, self._url = release, url

    def __enter__(self):
        with ExitStack() as cleanup:
            self._owner = cleanup.enter_context(psycopg.connect(self._url, autocommit=True))
            self._worker_role = self._new_role(cleanup, "worker")
            everything = self._new_role(cleanup, "worker", "operator")
            self._settings = {"OWNER_URL": self._url, "SPARE_ROLE": self._new_role(cleanup)}
            self.worker = self._start("worker", self._release, self._worker_role, cleanup)
            self.producer = self._start("producer", self._release, everything, cleanup)
            self.wait_for("tours", 1)
            self.push(cleanup.pop_all())
        return self

    def _new_role(self, cleanup, *parts):
        role = f"conveyor_test_{secrets.token_hex(4)}"
        self._owner.execute(f"create role {role} login password 'secret'")
        cleanup.callback(self._owner.execute, f"drop owned by {role}; drop role {role}")
        for part in parts:
            self._owner.execute("select conveyor.grant_access(%s, %s)", [role, part])
        return role

    def _start(self, name, code, role, cleanup):
        url = changed(self._url, user=role, password="secret")
        return Program(name, code, environment(url, **self._settings), cleanup)

    def start_new_worker(self):
        return self._start("worker", ROOT, self._worker_role, self)

    def reset(self):
        for program in (self.producer, self.worker):
            program.report("reset")

    def until(self, condition, failure, patience=90):
        deadline = time.monotonic() + patience
        while self.producer.report() and self.worker.report() and not condition():
            assert time.monotonic() < deadline, failure
            time.sleep(0.05)

    def wait_for(self, counter, more, program=None):
        """Until there have been `more` adds, jobs or tours."""
        program = program or (self.worker if counter == "jobs" else self.producer)
        goal = program.report()[counter] + more
        self.until(lambda: program.report()[counter] >= goal, f"the {counter} have stopped")

    def check_slots(self, patience=90):
        """Fails unless the release's worker can still fill every slot. It must be the only one."""
        add = "insert into conveyor.jobs (queue_name, name) select %s, 'meet' from generate_series(1, %s)"
        unfinished = "select from conveyor.jobs where name = 'meet' and state <> 'completed'"
        for queue in ("steady", "tour"):
            self._owner.execute(add, [queue, SLOTS])
            self.until(
                lambda: not self._owner.execute(unfinished).rowcount, "a slot has leaked", patience
            )

    def unsent_statements(self):
        return set(self.producer.report()["unsent"]) & set(self.worker.report()["unsent"])
