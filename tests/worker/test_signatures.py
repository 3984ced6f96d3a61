"""Whatever a type checker reads as Job[T] is typed, and a handler is judged by what we call."""

import functools
import sys
from dataclasses import dataclass
from typing import Annotated, Generic, Optional, TypeVar
from unittest import mock

import pytest

from conveyor_pg import Job, NewJob
from conveyor_pg.testing import run_due_jobs

T = TypeVar("T")


@dataclass
class Email:
    to: str


EmailJob = Job[Email]
Bound = TypeVar("Bound", bound=Job[Email])


def received(app, handlers):
    app.queue().add_bulk([NewJob(name, {"to": "ada"}) for name in handlers])
    return {job.name: type(job.data) for job in run_due_jobs(app.worker(handlers, start=False))}


def annotated(annotation):
    def handler(job): ...

    handler.__annotations__ = {"job": annotation}
    return handler


def test_every_spelling_of_the_annotation(sync_app):
    spellings = [
        EmailJob,
        "EmailJob",
        "'Job[Email]'",
        "conveyor_pg.Job[Email]",
        Job["Email"],
        Job[Annotated[Email, "note"]],
        Annotated[Job[Email], "note"],
        Optional["Job[Email]"],
        "Job[Email] | None",
        Job[Email] | Job[int],
        Bound,
    ]
    handlers = {str(n): annotated(spelling) for n, spelling in enumerate(spellings)}
    assert received(sync_app, handlers) == dict.fromkeys(handlers, Email)
    untyped = {
        str(n): annotated(kind) for n, kind in enumerate([Job, "Job", "Any", Job[T], object])
    }
    assert received(sync_app, untyped) == dict.fromkeys(untyped, dict)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement is new in 3.12")
def test_type_statements(sync_app):
    names = {"Job": Job, "Email": Email}
    source = """if True:
        type Plain = Job[Email]
        type Of[A, B] = Job[B] | None
        type Data = Email
        def plain(job: Plain): ...
        def generic(job: Of[int, Email]): ...
        def data(job: Job[Data]): ...
        def bound[D: Email](job: "Job[D]"): ...
    """
    exec(source, names)
    handlers = {name: names[name] for name in ("plain", "generic", "data", "bound")}
    assert received(sync_app, handlers) == dict.fromkeys(handlers, Email)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14")
def test_other_annotations_may_name_what_only_a_type_checker_sees(sync_app):
    def handler(job: Job[Email], db: Session = None) -> Reply: ...  # noqa: F821

    assert received(sync_app, {"a": handler, "b": passing(handler)}) == {"a": Email, "b": Email}


def test_a_string_may_name_a_local_or_a_nested_class(sync_app):
    @dataclass
    class Local:
        to: str

    class Service:
        Payload = Local

        def handle(self, job: "Job[Payload]"): ...

    def handler(job: "Job[Local]"): ...

    assert received(sync_app, {"a": handler, "b": Service().handle}) == {"a": Local, "b": Local}


def test_an_alias_that_is_missing_at_run_time_is_refused(sync_app):
    with pytest.raises(TypeError, match="'MissingJob' must resolve at run time"):
        sync_app.worker(annotated("MissingJob"))


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def injecting(function):
    @functools.wraps(function)
    def wrapper(work):
        return function("a session", work)

    return wrapper


class Decorator:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args):
        return self.__wrapped__(*args)


class Service(Generic[T]):
    def __call__(self, job: Job[T]): ...

    @passing
    def method(self, job: "Job[Email]"): ...

    @classmethod
    def of_class(cls, job: Job[Email]): ...


class Mailer(Service[Email]):
    pass


@dataclass
class Command:
    job: "Job[Email]"


def test_every_kind_of_callable(sync_app):
    def with_session(session: "Missing", job: "Job[Email]"): ...  # noqa: F821

    def with_mock(job: Job[Email], patched): ...

    def starred(*jobs: Job[Email]): ...

    handlers = {
        "injecting": injecting(with_session),
        "stacked": passing(Decorator(injecting(with_session))),
        "partial": functools.partial(passing(with_session), "a session"),
        "updated partial": functools.wraps(with_session)(functools.partial(with_session, "a")),
        "patched": mock.patch("os.getlogin")(with_mock),
        "starred": starred,
        "method": Service().method,
        "class method": Service.of_class,
        "generic": Service[Email](),
        "subclass": Mailer(),
    }
    assert received(sync_app, handlers) == dict.fromkeys(handlers, Email)
    job = sync_app.queue().add("class", {"to": "ada"})
    worker, seen = sync_app.worker({"class": Command}, start=False), []
    worker.events.on("active", lambda event: seen.append((event.job.id, event.job.data)))
    worker.drain()
    assert seen == [(job.id, Email("ada"))]


def test_a_wrapper_may_drop_the_job_but_must_take_it(sync_app):
    def no_arguments(): ...

    dropping = functools.wraps(no_arguments)(lambda job: no_arguments())
    assert received(sync_app, {"a": dropping, "b": mock.Mock(return_value=None)}) == {
        "a": dict,
        "b": dict,
    }
    with pytest.raises(TypeError, match="one argument"):
        sync_app.worker(functools.wraps(annotated(Job))(lambda job, more: None))
