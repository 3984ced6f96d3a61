"""Writes docs/reference/api.md from the public signatures and docstrings: `make reference`."""

import ast
import importlib
import inspect
import itertools
import os
import re
import textwrap
from enum import Enum
from pathlib import Path
from typing import get_args

from conveyor_pg.values.status import Obstacle

PAGE = Path(__file__).parent.parent / "docs/reference/api.md"
INTRODUCTION = """\
# Python reference

This page is the whole public API; anything else may change. It is made from the source.
The headings under "Keywords" only name the lists that signatures unpack, and are not for importing.

`AsyncStore`, `AsyncQueue`, `AsyncTask`, `AsyncDefinition`, `AsyncSteps`, `AsyncShards`, `AsyncWorker` and
`AsyncWorkerGroup` have their twins' methods and arguments. Whatever waits on the database is awaited, or
entered with `async with`. An async store, queue or task also has `.sync`, its twin.
[Django](django.md) and [monitoring](monitoring.md) have their own pages.
"""
SECTIONS = {
    "Stores and queues": "conveyor_pg: migrate Store Queue Task Definition Shards",
    "Jobs": "conveyor_pg: Job JobError JobAttempt NewJob JobOptions NewSchedule chain "
    "get_current_job",
    "Keywords for edits and schedules": "conveyor_pg.values.options: JobChanges ScheduleOptions",
    "Keywords for finding jobs": "conveyor_pg.values.search: Where BulkOptions",
    "Finding and statistics": "conveyor_pg: BulkCount Failure RunTimes",
    "Workers": "conveyor_pg: Worker WorkerGroup Batch Middleware Snooze Unrecoverable PauseJobName "
    "PauseGroup",
    "Steps": "conveyor_pg: Steps Step SignalResult SignalTimeout Suspended",
    "Pauses and status": "conveyor_pg: Pause PauseStatus Resumed PauseChange Status Backlog Activity "
    "WorkerInfo RunningJob Limit Ramp Breaker Schedule Explanation",
    "Groups": "conveyor_pg: GroupStatus GroupLimit GroupPauseStatus GroupTotals",
    "Events": "conveyor_pg: Events Subscription PauseEvent JobEvent JobChange WorkerEvent "
    "ErrorEvent JobLogFilter",
    "Errors": "conveyor_pg: ConveyorError InvalidValue InvalidType NotFound DatabaseError "
    "DatabaseUnavailable SchemaError WaitTimeout SearchTimeout JobFailed JobCancelled JobTimeout "
    "PayloadError Stalled ProcessCrashed MemoryExceeded "
    "ChildFailed ShardError ShardUnavailable Expired",
    "`conveyor_pg.schema`": "conveyor_pg.schema: upgrade downgrade include_object",
    "`conveyor_pg.dashboard`": "conveyor_pg.dashboard: Dashboard TokenAuth",
    "`conveyor_pg.testing`": "conveyor_pg.testing: make_job get_step_results running run_due_jobs "
    "get_enqueued assert_enqueued send_signal skip_sleep time_out",
}
ALIASES = """\
| In a signature | Means |
|---|---|
| `Duration` | A `timedelta`, a number of seconds, or [text](jobs.md#options) such as `"90s"`. |
| `JobState` | One of the [states](jobs.md#a-job). |
| `States` | A `JobState`, or several. |
| `Handlers` | A function of the job, a mapping from names to such, or a list of tasks and definitions. |
| `Calls` | A tuple of arguments, or a dict of them by name, for each job. |
| `ErrorTypes` | An exception class, or several. |
| `Backoff` | A function of the job and the error that returns a `Duration`, or `None`. |
| `Progress` | A function of a list of `RunningJob`. |
| `Obstacle` | OBSTACLES |
""".replace("OBSTACLES", ", ".join(f'`"{name}"`' for name in get_args(Obstacle)))
PLAINER = {
    "_Store": "Store",
    "_L": "Listener",
    "idle.": "",
    "_ANY": "...",
    "UNSET": "...",
    "SHUTDOWN_TIMEOUT": "20",
}


def parse(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def prose(docstring):
    """Its paragraphs on one line, without the examples: the manual has those."""
    paragraphs = inspect.cleandoc(docstring or "").split("\n\n")
    text = " ".join(" ".join(p.split()) for p in paragraphs if re.fullmatch(r"(?s)\S.*[^.]\.", p))
    return text.replace('"__all__"', '`"__all__"`')


def signature(name, function):
    node = parse(function)
    node.args.args = [argument for argument in node.args.args if argument.arg != "self"]
    returns = ast.unparse(node.returns)
    arguments = ast.unparse(node.args).replace("=", " = ").replace("'", '"')
    return f"`{name}({arguments}){'' if returns == 'None' else f' -> {returns}'}`"


def members(kind):
    """Fields, properties and methods: inherited ones first, each in the order of the source."""
    for owner in reversed(kind.__mro__):
        if not owner.__module__.startswith("conveyor_pg"):
            continue
        for node, following in itertools.pairwise([*parse(owner).body, None]):
            if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
                note = following.value.value if isinstance(following, ast.Expr) else ""
                yield f"`{node.target.id}: {ast.unparse(node.annotation)}`", prose(note)
            elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                if "overload" in map(ast.unparse, node.decorator_list):
                    continue
                member = vars(owner)[node.name]
                if isinstance(member, property):
                    yield f"`{node.name}: {ast.unparse(node.returns)}`", prose(member.__doc__)
                else:
                    yield signature(node.name, member), prose(member.__doc__)


def describe(name, thing):
    lines = [f"### {name}", ""]
    if not inspect.isclass(thing):
        return [*lines, signature(name, thing), "", prose(thing.__doc__), ""]
    if issubclass(thing, Exception):
        lines += [f"Derives from {' and '.join(f'`{b.__name__}`' for b in thing.__bases__)}.", ""]
    is_given = (
        name in ("Task", "Definition", "Events", "Subscription") or "errors" in thing.__module__
    )
    if inspect.isfunction(thing.__init__) and not (is_given or issubclass(thing, Enum)):
        lines += [signature(name, thing.__init__), ""]
    listed = [f"- {code} {note}".rstrip() for code, note in members(thing)]
    return [*lines, prose(thing.__doc__), "", *listed, *([""] if listed else [])]


def link_to_page(link):
    """A docstring names a page of the manual without its folder."""
    [found] = PAGE.parent.parent.rglob(link[1])
    return f"]({os.path.relpath(found, PAGE.parent)}"


def page():
    lines = [INTRODUCTION, ALIASES]
    for title, listing in SECTIONS.items():
        module, names = listing.split(": ")
        lines += [f"## {title}", ""]
        for name in names.split():
            lines += describe(name, getattr(importlib.import_module(module), name))
    lines = [
        re.sub(r"Annotated\[(\w+), .*\]", r"\1", line).replace(" | UnsetType", "") for line in lines
    ]
    text = re.sub(rf"\b({'|'.join(PLAINER)})\b", lambda found: PLAINER[found[0]], "\n".join(lines))
    return re.sub(r"\]\(([\w-]+\.md)", link_to_page, text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
