"""A value reaches its handler as it was given, or the add is refused."""

import enum
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field

from conveyor_pg import ConveyorError, InvalidType, InvalidValue, Job, NewJob
from conveyor_pg.testing import run_due_jobs
from tests.support import run

T = TypeVar("T")
SECOND_0130 = datetime(2030, 11, 3, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York"))


def model(annotation, default=..., **options):
    return pydantic.create_model("Model", x=(annotation, default), **options)


def holder(annotation):
    return dataclass(type("Holder", (), {"__annotations__": {"x": annotation}}))


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int


@dataclass(frozen=True)
class Animal:
    name: str


@dataclass(frozen=True)
class Dog(Animal):
    breed: str


class Base(BaseModel):
    a: int = 0


class Derived(Base):
    b: int = 0


class Twin(BaseModel):
    a: int = 0


class Private(BaseModel):
    _token: str = ""

    def with_token(self):
        self._token = "t"
        return self


class Computed(BaseModel):
    x: int

    @pydantic.computed_field
    def double(self) -> int:
        return 2 * self.x


@dataclass
class Doubling:
    x: int = field(compare=False)

    def __post_init__(self):
        self.x *= 2


@dataclass
class Derives:
    x: int
    y: int = field(init=False)

    def __post_init__(self):
        self.y = self.x + 1


@dataclass
class Box(Generic[T]):
    x: T


class Renamed(msgspec.Struct, rename="camel", tag=True, omit_defaults=True):
    dry_run: bool = False
    other: int = 0


class Row(msgspec.Struct, array_like=True, tag=True):
    animal: Animal


CHANGED = {
    "serialization alias": model(bool, Field(False, serialization_alias="X"))(x=True),
    "validation alias": model(bool, Field(False, validation_alias="X"))(X=True),
    "excluded": model(int, Field(0, exclude=True))(x=1),
    "private": Private().with_token(),
    "serializer": model(Annotated[float, pydantic.PlainSerializer(lambda x: x // 1)])(x=1.5),
    "validator": model(Annotated[int, pydantic.AfterValidator(lambda x: x * 100)])(x=1),
    "__post_init__": Doubling(1),
    "subclass of a model": model(Base)(x=Derived(b=1)),
    "subclass of a dataclass": holder(list[Animal])([Dog("a", "b")]),
    "another model of the union": model(Base | Twin)(x=Twin()),
    "another scalar of the union": model(str | Decimal)(x=Decimal(1)),
    "Any with a datetime": holder(dict[str, Any])({"at": SECOND_0130}),
    "Any with bytes": holder(Any)(b"x"),
    "Any with a set": model(Any)(x={1}),
    "Any with an enum": holder(Any)(Colour.RED),
    "Any with a named tuple": holder(Any)(Point(1)),
    "integer keys": holder(dict)({1: "a"}),
    "keys that collide": holder(dict)({1: "a", "1": "b"}),
    "order of keys": model(OrderedDict[str, int])(x=OrderedDict(b=1, a=2)),
    "an integer that no float holds": holder(float)(2**53 + 1),
    "a wrong type": holder(int)("1"),
    "a naive fold": holder(datetime)(SECOND_0130.replace(tzinfo=None)),
    "a time in a zone": holder(time)(time(9, tzinfo=ZoneInfo("Europe/Paris"))),
}
KEPT = [
    model(bool, Field(False, alias="X"))(X=True),
    model(int, Field(0, exclude=True))(),
    model(int, __config__={"extra": "allow"})(x=1, more=[2]),
    model(Derived | Base)(x=Derived(b=1)),
    model(pydantic.Json[list[int]])(x="[1]"),
    pydantic.RootModel[list[Base]]([Base(a=1)]),
    Computed(x=1),
    Derives(1),
    Renamed(dry_run=True),
    Row(Animal("a")),
    holder(Base)(Base(a=1)),
    holder(Decimal)(Decimal("1.10")),
    holder(Decimal)(0),
    holder(enum.StrEnum("Size", ["small"]))("small"),
    holder(tuple[Point, tuple[int]])(((1,), Point(2))),
    holder(bytes)(b"\0\xff"),
    holder(dict[int, Colour])({10: Colour.RED, 9: Colour.RED}),
    holder(frozenset[Animal])(frozenset({Animal("a")})),
    holder(tuple[float, float, int, Point])((1e22, 1e-7, 2**70, Point(1))),
]
WAYS = {
    "add": lambda queue, data: queue.add("a", data),
    "bulk": lambda queue, data: queue.add_bulk([NewJob("a", {"inside": [data]})]),
    "deduplicated": lambda queue, data: queue.add("a", data, dedup_key=True),
    "flow": lambda queue, data: queue.store.add_flow(NewJob("a", data, queue_name="q")),
    "schedule": lambda queue, data: queue.every(60, "a", data),
}


def deliver(app, kind, add):
    """What the handler of a definition of `kind` gets, or else the job's error."""
    definition, seen = app.queue(max_attempts=1).define("a", kind), []
    definition.handler(lambda job: seen.append(job.data))
    add(definition)
    [job] = run_due_jobs(app.worker([definition], start=False), raise_errors=False)
    return seen[0] if seen else f"{job.errors[0].type}: {job.errors[0].message}"


def test_a_value_that_would_change_is_refused_by_every_way_of_adding(sync_app, sql):
    queue = sync_app.queue()
    for case, data in CHANGED.items():
        for add in WAYS.values():
            with pytest.raises(ConveyorError, match=r"would arrive|cannot be read back"):
                add(queue, data)
        if "alias" not in case or "validation" in case:
            for add in (queue.define("a", type(data)).add, queue.define("a", type(data)).new):
                with pytest.raises(ConveyorError, match=r"would arrive|does not fit"):
                    add(data)
    assert sql("select id from conveyor.jobs") == [] and queue.get_schedules() == []


def test_a_refusal_names_the_field_and_not_its_value(sync_app):
    secretive = pydantic.create_model("M", key=(str, ...), x=(int, Field(exclude=True)))
    with pytest.raises(InvalidType, match=r"Field required - at `\$.x`$"):
        sync_app.queue().add("a", secretive(key="hunter2", x=1))
    with pytest.raises(InvalidValue, match=r"data\['x'\]\[0\] would arrive as Animal, not Dog"):
        sync_app.queue().add("a", CHANGED["subclass of a dataclass"])


@pytest.mark.parametrize("way", ["definition", "add"])
@pytest.mark.slow
def test_other_values_arrive_as_they_were_given(sync_app, way):
    for data in KEPT:
        add = {"definition": lambda d: d.add(data), "add": lambda d: d._queue.add("a", data)}[way]  # noqa: B023
        arrived = deliver(sync_app, type(data), add)
        assert arrived == data and type(arrived) is type(data)


@pytest.mark.slow
def test_a_definition_carries_what_only_its_type_can_bring_back(sync_app):
    one_way = CHANGED["serialization alias"]
    for kind, data in [
        (type(one_way), one_way),
        (set[int], {1}),
        (dict[int, bytes], {1: b"a"}),
        (Box[Animal], Box(Animal("a"))),
    ]:
        assert deliver(sync_app, kind, lambda d: d.add(data)) == data  # noqa: B023
    for kind, data in [(Animal, Dog("a", "b")), (Base, Twin()), (Base, Derived()), (list, {1})]:
        with pytest.raises(ConveyorError, match=r"would arrive as|unknown field"):
            sync_app.queue().define("a", kind).add(data)


@pytest.mark.slow
def test_the_documented_conversions_of_typed_fields(sync_app):
    def through(annotation, value):
        kind = holder(annotation)
        return deliver(sync_app, kind, lambda d: d.add(kind(value))).x

    assert through(datetime, SECOND_0130).isoformat() == "2030-11-03T01:30:00-05:00"
    assert through(Sequence[float], (1, 2.5)) == [1.0, 2.5]
    assert deliver(sync_app, Animal, lambda d: d.add({"name": "a"})) == Animal("a")
    assert deliver(sync_app, dict, lambda d: d.add({"c": Colour.RED})) == {"c": "red"}


def test_a_result_or_progress_that_would_lose_something_is_refused(sync_app):
    lossy = [
        (CHANGED["subclass of a model"], "only the fields of Base"),
        (CHANGED["keys that collide"], "two keys"),
        (CHANGED["a time in a zone"], "no UTC offset"),
        (datetime(2030, 1, 1, tzinfo=timezone(timedelta(seconds=90))), "seconds in its UTC offset"),
    ]

    def handler(job):
        if job.name == "fine":
            return [CHANGED["validator"], CHANGED["Any with an enum"]]
        return job.update_progress(lossy[job.data][0]) if job.name == "p" else lossy[job.data][0]

    queue = sync_app.queue(max_attempts=1)
    jobs = queue.add_bulk(NewJob(name, n) for name in "rp" for n in range(len(lossy)))
    fine = queue.add("fine")
    sync_app.worker(handler, start=False).drain()
    for job in jobs:
        assert lossy[job.data][1] in queue.get_job(job.id).errors[0].message
    assert queue.get_job(fine.id).result == [{"x": 100}, {"x": "red"}]


class AnimalDict(TypedDict):
    name: str


class AnimalStruct(msgspec.Struct):
    name: str


class AnimalModel(BaseModel):
    name: str


@pytest.mark.parametrize("kind", [Animal, AnimalDict, AnimalStruct, AnimalModel])
@pytest.mark.slow
def test_an_unknown_field_at_any_depth_does_not_fit_a_definition(sync_app, kind):
    queue, newer = sync_app.queue(), {"name": "a", "age": 1}
    in_model = kind is AnimalModel or kind is Animal
    for outer, data, path in [
        (kind, newer, "$.age"),
        (dict[int, list[kind | None]], {"1": [None, newer]}, "$.1[1].age"),
        ((model if in_model else holder)(tuple[int, kind]), {"x": [1, newer]}, "$.x[1].age"),
    ]:
        error = deliver(sync_app, outer, lambda d: queue.add("a", data))  # noqa: B023
        assert error.startswith("PayloadError") and f"unknown field `{path}`" in error
        with pytest.raises(InvalidType, match="unknown field"):
            queue.define("a", outer).add(data)


def test_a_class_may_say_that_it_ignores_unknown_fields(sync_app):
    @dataclass
    class Easy:
        x: Animal
        ignore_unknown_fields = True

    queue = sync_app.queue()
    for kind in (Easy, model(Animal, __config__={"extra": "ignore"})):
        data = {"x": {"name": "a"}, "more": 1}
        assert deliver(sync_app, kind, lambda d: queue.add("a", data)).x == Animal("a")  # noqa: B023
        with pytest.raises(InvalidType, match=r"\$.x.age"):
            queue.define("a", kind).add({"x": {"name": "a", "age": 1}})


def test_every_key_that_a_model_reads_is_known(sync_app):
    choices = pydantic.AliasChoices("old", pydantic.AliasPath("deep", 0))
    kind = model(int, Field(validation_alias=choices), __config__={"populate_by_name": True})
    definition = sync_app.queue().define("a", kind)
    assert len(definition.add_bulk([{"old": 1}, {"deep": [1, 2]}, {"x": 1}])) == 3


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


@pytest.mark.slow
def test_a_union_of_classes_is_a_type(sync_app):
    for kind, data in [
        (Cat | Fish, Fish()),
        (Annotated[Cat | Fish, Field(discriminator="kind")], Fish()),
        (list[Cat | Fish], [Fish(), Cat()]),
        (Base | Derived, Derived()),
        (Derived | Base, Base()),
        (Animal | Dog | None, Dog("a", "b")),
        (Animal | Cat | int | None, None),
    ]:
        assert deliver(sync_app, kind, lambda d: d.add(data)) == data  # noqa: B023

    def handler(job: Job[Base | Twin]): ...

    sync_app.queue().add("a", Twin())
    with pytest.raises(ValueError, match="fits both Base and Twin"):
        run_due_jobs(sync_app.worker(handler, start=False))


def test_equal_payloads_give_equal_keys(sync_app):
    def key(data):
        return sync_app.queue().add("a", data, dedup_key=True).dedup_key

    at, amount, ids = holder(dict[datetime, datetime]), model(Decimal), holder(set[int])
    in_utc = SECOND_0130.astimezone(UTC)
    pairs = [
        ({"a": 1, "b": [0, 10**20]}, {"b": (-0.0, 1e20), "a": 1.0}),
        ([SECOND_0130], [in_utc]),
        (at({SECOND_0130: SECOND_0130}), at({in_utc: in_utc})),
        (amount(x="1.50"), amount(x="1.5")),
        (ids({0, 8, 16}), ids({16, 8, 0})),
        ([SECOND_0130.replace(fold=0)],) * 2,
        ([1, 2], [1, 2]),
        ([2, 1], [2, 1]),
        ([2, True], [2, True]),
    ]
    assert [key(one) for one, _ in pairs] == [key(other) for _, other in pairs]
    assert len({key(one) for one, _ in pairs}) == len(pairs)
    as_in_the_first_release = hashlib.sha256(b'["a",{"a":[1.5,"x"],"b":null}]').hexdigest()
    assert key({"b": None, "a": [1.5, "x"]}) == as_in_the_first_release


@pytest.mark.slow
def test_a_set_gives_the_same_key_in_every_process(url, sql):
    program = """if True:
        import conveyor_pg, pydantic
        Tags = pydantic.create_model("Tags", tags=(list[set[str]], ...))
        queue = conveyor_pg.Queue("q", store=conveyor_pg.Store())
        queue.add("a", Tags(tags=[set("abcdefgh")]), dedup_key=True)
    """
    for seed in "12":
        assert run([sys.executable, "-c", program], url, PYTHONHASHSEED=seed).returncode == 0
    assert sql.value("select count(*) from conveyor.jobs") == 1


def test_a_subclass_of_a_scalar_arrives_as_its_declared_base(sync_app):
    text, count, ratio = (type("Marked", (kind,), {}) for kind in (str, int, float))
    given = {text("k"): (text("<p>"), count(2), ratio(0.5))}
    arrived = deliver(sync_app, dict[str, tuple[str, int, float]], lambda job: job.add(given))
    assert arrived == {"k": ("<p>", 2, 0.5)}
