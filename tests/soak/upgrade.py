"""The long soak, which begins on the real release 0.1 and upgrades while the faults go on."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.releases.rolling import RELEASE_COMMIT, export_release, migrate_with
from tests.soak.run import NO_SWEEP, PRODUCERS, WORKERS, Soak
from tests.support import CLI, ROOT, kill, run


class UpgradingSoak(Soak):
    def _prepare_database(self):
        (release := self.folder / "release").mkdir()
        assert export_release(release), f"this clone lacks release 0.1 (commit {RELEASE_COMMIT})"
        self.release, self.old_slots = release, set(range(WORKERS))
        self.old_pids, self.old_producers = set(), []
        super()._prepare_database()
        self.cluster.sql("drop schema conveyor cascade")
        migrate_with(release, self.cluster.url)

    def _spawn_worker(self, slot):
        if slot not in self.old_slots:
            return super()._spawn_worker(slot)
        process = self._spawn_old(self._worker_command("old_worker"), self.routes[slot][0])
        self.old_pids.add(process.pid)
        return process

    def _workers_in(self, slot):
        return 1 if slot in self.old_slots else super()._workers_in(slot)

    def _spawn_old(self, command, url, **options):
        env = self._environment(url, PYTHONPATH=f"{self.release}{os.pathsep}{ROOT}")
        process = subprocess.Popen(command, cwd=self.release, env=env, text=True, **options)
        self.cleanup.callback(kill, process)
        return process

    def _follow_plan(self):
        """A fifth of the faults come first, then one in the migration, and one after each change."""
        faults = list(self.faults)

        def cause(count):
            for fault in faults[:count]:
                faults.remove(fault)
                for producer in self.old_producers:
                    print(self.quota() / PRODUCERS, file=producer.stdin, flush=True)
                self._cause(fault)

        for number in range(PRODUCERS):
            command = [sys.executable, "-m", "tests.soak.old_producer", f"{self.seed} old {number}"]
            self.old_producers += [
                self._spawn_old(command, self.cluster.url, stdin=subprocess.PIPE)
            ]
        cause(len(faults) // 5)
        with ThreadPoolExecutor() as threads:
            migration = threads.submit(self._migrate)
            cause(1)
        migration.result()
        self._insist(self.cluster.sql, NO_SWEEP)
        cause(1)
        for slot in range(WORKERS):
            self._replace_worker(slot)
            cause(1)
        while self.old_producers:
            self._stop_producer(self.old_producers.pop())
        self._start_new_features()
        for fault in faults:
            self._cause(fault)

    def _migrate(self):
        """A fault may interrupt it, and the next try then goes on from there."""
        for self.migrations in range(1, 21):
            if (done := run([*CLI, "migrate"], self.cluster.url)).returncode == 0:
                return
        raise AssertionError(done.stderr)

    def _replace_worker(self, slot):
        old = self.workers[slot]
        self.old_slots.remove(slot)
        self._start_worker(slot)
        old.terminate()
        assert old.wait(60) == 0

    def _stop_producer(self, old):
        old.stdin.close()
        assert old.wait(60) == 0
        self.record.read(notes := self.folder / f"{old.pid}.jsonl")
        notes.unlink()

    def _count(self):
        runs = (run for runs in self.record.runs.values() for run in runs)
        return super()._count() | {
            "runs on workers of release 0.1": sum(run.pid in self.old_pids for run in runs),
            "tries of the migration": self.migrations,
        }
