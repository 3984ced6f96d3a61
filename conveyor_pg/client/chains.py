"""Chains: flows of one branch, written in the order that they run."""

import copy
from functools import partial
from typing import Any

from conveyor_pg import _checks
from conveyor_pg.client.definitions import BaseDefinition
from conveyor_pg.client.tasks import BaseTask
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values.options import NewJob


def chain(first: NewJob, /, *rest: BaseDefinition[Any] | partial[Any] | NewJob) -> NewJob:
    """A flow in which each job's result is the next one's argument. It returns the last job.

        store.add_flow(chain(fetch.new(url), parse, partial(save, folder="news")))

    A task gets the result as its first parameter that no `functools.partial` has bound. A definition,
    or a `NewJob` with no data, gets it as its data.
    """
    if not isinstance(first, NewJob):
        error = _checks.wrong_type("the first link of a chain", "a NewJob", first)
        is_uncalled = isinstance(first, BaseDefinition)
        raise InvalidType(f"{error}. Give its arguments to .new()") if is_uncalled else error
    last = first
    for number, link in enumerate(rest, 2):
        try:
            job = _job_for(link)
        except (InvalidType, InvalidValue) as error:
            raise type(error)(f"in link {number} of the chain: {error}") from None
        if job.queue_name is None:
            job.queue_name = last.queue_name
        if job.options.get("group") is None and last.options.get("group") is not None:
            job.options = {**job.options, "group": last.options["group"]}
        job.children, last = [last], job
    return last


def _job_for(link: object) -> NewJob:
    call = link if isinstance(link, partial) else None
    target = link if call is None else call.func
    if isinstance(target, BaseTask):
        args, kwargs = ((), {}) if call is None else (call.args, call.keywords)
        parameter, arguments = target._data_type.bind_all_but_one(args, kwargs)
        job = target._checked_new(arguments)
        job._result_goes_to = parameter
        return job
    if isinstance(link, BaseDefinition):
        job = NewJob(link.name, queue_name=link.queue_name, **link._options)
        job._origin = link._origin
    elif isinstance(link, NewJob):
        if link.data is not None or link.children:
            raise InvalidValue(
                f"{link.name!r} gets its data from the link before it, so it can have neither data nor "
                "children. For a task, give the task itself, or functools.partial(task, name=value)"
            )
        job = copy.copy(link)
    else:
        raise _checks.wrong_type("it", "a task, a partial of one, a definition or a NewJob", target)
    if job.on_child_failure != "fail":
        raise InvalidValue(
            "it needs the result of the link before it, so it cannot ignore a failure"
        )
    if job._origin is not None:
        job._origin = job._origin._replace(encode=_no_data_yet)
    job._result_goes_to = ""
    return job


def _no_data_yet(data: object) -> bytes:
    return b"null"
