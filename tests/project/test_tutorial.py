"""Follows the tutorial in order, as a reader with three terminals would."""

import doctest
import re
import signal
import subprocess
import sys

import pytest

from tests.support import CLI, ROOT, environment, kill, wait_for

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
RESTART = "Stop the worker with Ctrl-C and start it again"
PARTS = re.findall(rf"^```(\w+)\n(.*?)^```|({RESTART})", PAGE, re.M | re.S)


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(url, sql, cli, tmp_path, monkeypatch, request):
    monkeypatch.setenv("CONVEYOR_DATABASE_URL", url)
    monkeypatch.syspath_prepend(tmp_path)
    prompt, names = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False), {}
    output = tmp_path / "output"

    def start_worker():
        with output.open("a") as file:
            variables = environment(url, PYTHONUNBUFFERED="1")
            command = [*CLI, "worker", "shop:worker"]
            process = subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=file)
        request.addfinalizer(lambda: kill(process))
        return process

    for language, block, is_restart in PARTS:
        if language == "py":
            (tmp_path / "shop.py").write_text(block)
            request.addfinalizer(lambda: sys.modules.pop("shop").store.close())
        elif block == "$ conveyor-pg worker shop:worker\n":
            worker = start_worker()
        elif is_restart:
            wait_for(lambda: "looking up order 1" in output.read_text())
            worker.send_signal(signal.SIGINT)
            assert worker.wait() == 0
            worker = start_worker()
        elif language == "sql":
            sql(block)
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(block, names, "tutorial", None, 0)
            assert prompt.run(session, clear_globs=False).failed == 0
            names = session.globs

    assert output.read_text().count("looking up order 1") == 1
    assert sql("select distinct state from conveyor.jobs") == [("completed",)]
    assert "mail is down" in cli("history").stdout
