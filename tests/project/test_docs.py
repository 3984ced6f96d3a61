"""The documentation's code runs, and its links lead somewhere."""

import re
import shlex
import signal
import subprocess
import sys

import pytest

import conveyor_pg
from conveyor_pg import dashboard, testing
from conveyor_pg.cli import main
from scripts import reference
from tests.support import ROOT, environment, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pages_with("python")
@pytest.mark.slow
def test_python_blocks_run(page, url, sql):
    command = [sys.executable, "-u", "-c", "\n".join(blocks(page, "python"))]
    if page.name != "README.md":
        done = run(command, url)
        assert done.returncode == 0, done.stderr
        return
    with subprocess.Popen(
        command, env=environment(url), stdout=subprocess.PIPE, text=True
    ) as quickstart:
        try:
            assert quickstart.stdout.readline() == "sending to ada@example.com\n"
        finally:
            quickstart.send_signal(signal.SIGINT)
    assert quickstart.returncode == 0 and sql("select state from conveyor.jobs") == [("completed",)]


@pages_with("sql")
def test_sql_blocks_run_and_leave_nothing_paused(page, psql, sql):
    done = psql("\n".join(blocks(page, "sql")))
    assert done.returncode == 0, done.stderr
    assert sql("select * from paused_job_names") == []


@pages_with("sh")
@pytest.mark.slow
def test_shell_blocks_run_and_leave_nothing_paused(page, cli, sql):
    for line in "".join(blocks(page, "sh")).splitlines():
        if words := shlex.split(line, comments=True):
            assert words[0] == "conveyor-pg" and cli(*words[1:]).returncode == 0, line
    assert sql("select * from paused_job_names") == []


@pytest.mark.parametrize(
    "example, lines",
    [
        ("maintenance_window", ["running during the window: 0", "all 100 completed afterwards"]),
        ("feature_flag", ["flag on, still paused: True", "incident over, still paused: False"]),
        (
            "publishing",
            ["the model writes a draft", "published: All about tea [de], All about tea [fr]"],
        ),
        ("vendor_outage", ["print-label ran on attempt 1", "call-api ran on attempt 1"]),
    ],
)
@pytest.mark.slow
def test_examples(url, example, lines):
    done = run([sys.executable, f"examples/{example}.py"], url)
    printed = done.stdout.splitlines()
    assert (done.stderr, [printed[0], printed[-1]]) == ("", lines)


@pytest.mark.slow
def test_the_example_that_was_ported_from_celery(url):
    done = run([sys.executable, "examples/from_celery.py"], url)
    printed = ["charged Decimal('9.90')", "in all 5.00", "render ended with JobTimeout"]
    assert done.stdout.splitlines() == printed, done.stderr


@pytest.mark.slow
def test_the_webhooks_example_shows_what_its_page_does(url):
    done = run([sys.executable, "examples/webhooks.py"], url)
    [shown] = blocks(ROOT / "docs/guides/groups.md", "console")
    figures = re.compile(r"after \d+|than [1-4] ")
    assert done.stderr == "" and figures.sub("", done.stdout) in figures.sub("", shown)
    flood_jobs_ahead = int(re.findall(r"after (\d+) of 2000", done.stdout)[0])
    assert flood_jobs_ahead < 500 and done.stdout.splitlines()[-1] == shown.splitlines()[-1]


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
                ]


def test_every_command_and_option_is_in_the_manual():
    manual = (ROOT / "docs/reference/cli.md").read_text("utf-8")

    def check(group, prefix):
        for name, command in group.commands.items():
            assert f"`{prefix}{name}" in manual
            assert all(p.opts[0] in manual for p in command.params if p.opts[0].startswith("--")), (
                name
            )
            if hasattr(command, "commands"):
                check(command, f"{prefix}{name} ")

    check(main, "")


@pytest.mark.slow
def test_the_reference_is_current_and_has_every_public_name():
    page = reference.page()
    assert reference.PAGE.read_text("utf-8") == page, "run `make reference`"
    for module in (conveyor_pg, dashboard, testing):
        for name in module.__all__:
            assert re.search(rf"### {name}\n|`{name}`", page), name
