"""A function's parameters as the type of a payload: one JSON object, by parameter name."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import Any, Unpack, get_args, get_origin

import msgspec

from conveyor_pg import _checks, _payloads
from conveyor_pg._payloads.annotations import UNEVALUATED, enclosing_locals, resolve, visible_names
from conveyor_pg._payloads.classes import SCALARS
from conveyor_pg._payloads.reading import Decode, decoder, describe, union_members
from conveyor_pg._payloads.round_trip import DataType
from conveyor_pg._payloads.size import MAX_BYTES, NeedsCloserLook, check_plain
from conveyor_pg.errors import InvalidType, InvalidValue, PayloadError
from conveyor_pg.values import celery
from conveyor_pg.values.job import Job
from conveyor_pg.values.options import ScheduleOptions

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode
_BACKSLASH = ord("\\")
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Arguments:
    """Only the arguments that were given are stored, so a default is always the worker's.

    Annotations are resolved at first use, because one may name a class that is defined later.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function
        try:
            self._signature = inspect.signature(function, **UNEVALUATED)
        except ValueError as error:
            raise InvalidType(f"{name!r} cannot be a task: {error}") from None
        parameters = list(self._signature.parameters.values())
        if parameters and parameters[0].name in ("self", "cls"):
            raise InvalidType(
                f"the task {name!r} takes {parameters[0].name!r}, which cannot be stored. Make it a "
                "plain function. In place of Celery's bind=True, call get_current_job()"
            )
        self._is_all_by_name = all(each.kind in _BY_NAME for each in parameters)
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._known = set(self._signature.parameters)
        self._required = {
            p.name for p in parameters if p.default is p.empty and p.kind not in _VARIADIC
        }
        can_be_positional = self._required <= set(self._positional)
        self._enough = set(
            range(len(self._required), len(self._positional) + 1) if can_be_positional else ()
        )
        # The locals of an enclosing function may be gone by the first use.
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._locals = enclosing_locals(code) if code else {}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if self._is_all_by_name:  # `Signature.bind` would cost more than the rest of a bulk add.
            bound, index = kwargs.copy(), 0
            for name in self._positional[: len(args)]:
                bound[name] = args[index]
                index += 1  # noqa: SIM113
            if not kwargs and len(args) in self._enough:
                return bound
            is_each_once = len(bound) == len(args) + len(kwargs)
            if is_each_once and self._required <= bound.keys() <= self._known:
                return bound
        try:
            return dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            hint = "".join([self._hint(key) for key in kwargs if key not in self._known][:1])
            raise InvalidType(
                f"the arguments do not fit the task {self._name!r}: {error}{hint}"
            ) from None

    def bind_all_but_one(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        """For a link of a chain: the first parameter that these leave free, and the others' values."""
        misfit = f"the arguments do not fit the task {self._name!r}"
        try:
            bound = dict(self._signature.bind_partial(*args, **kwargs).arguments)
        except TypeError as error:
            raise InvalidType(f"{misfit}: {error}") from None
        parameters = self._signature.parameters.values()
        free = [p.name for p in parameters if p.name not in bound and p.kind not in _VARIADIC]
        if not free:
            raise InvalidType(f"the task {self._name!r} has no parameter left to take a result")
        for name in free[1:]:
            if name in self._required:
                raise InvalidType(
                    f"{misfit}: the result goes to {free[0]!r}, and nothing to {name!r}. "
                    f"Bind it with functools.partial({self._name}, {name}=...)"
                )
        return free[0], bound

    def _hint(self, keyword: str) -> str:
        if keyword == "connection" or keyword in ScheduleOptions.__annotations__:
            return f". An option goes in {self._name}.using({keyword}=...)"
        if keyword in celery.OPTIONS:
            ours = celery.OPTIONS[keyword]
            return f". Options go in {self._name}.using(...). For Celery's {keyword}, {ours}"
        return ""

    def is_evidently_right(self, arguments: dict[str, Any]) -> bool:
        """Whether each is a scalar of just the type that is declared, so that none need be read back."""
        scalars = self._scalars
        for name in arguments:
            kind = type(value := arguments[name])
            if kind not in scalars.get(name, ()) or (kind is float and not -1e16 < value < 1e16):
                return False
        return True

    def encode(self, arguments: Any) -> bytes:
        if type(arguments) is not dict:
            raise _checks.wrong_type("a task's data", "a dict of its arguments", arguments)
        if self.is_evidently_right(arguments):
            try:
                encoded = _encode(arguments)
            except ValueError:
                pass  # The closer look below says what is wrong.
            else:  # Without an escape, it has no NUL.
                is_safe = len(encoded) <= MAX_BYTES and _BACKSLASH not in encoded
                return encoded if is_safe else _payloads.encode("arguments", arguments)
        for name in arguments.keys() - self._known:
            raise InvalidType(f"the task {self._name!r} has no parameter {name!r}")
        types = self._types
        encoded = _encode(
            {k: msgspec.Raw(types[k].encode(value)) for k, value in arguments.items()}
        )
        if len(encoded) > MAX_BYTES:
            raise _payloads.too_large("the sum of the arguments")
        return encoded

    @cached_property
    def decode(self) -> Decode:
        decoders = {name: each.decode for name, each in self._types.items()}
        required = self._required

        def decode(text: str | bytes) -> dict[str, Any]:
            # A job from SQL, a schedule or the command line may have no data at all.
            arguments: dict[str, Any] = {} if text in ("null", b"null") else _split(text)
            for name, raw in arguments.items():
                if name not in decoders:
                    raise ValueError(f"the task has no parameter {name!r:.200}")
                try:
                    arguments[name] = decoders[name](bytes(raw))
                except Exception as error:
                    raise ValueError(f"in the argument {name!r}: {describe(error)}") from None
            if not required <= arguments.keys():
                raise ValueError(f"it lacks the argument {min(required - arguments.keys())!r}")
            return arguments

        return decode

    def handler(self) -> Callable[[Job[Any]], Any]:
        """The function as a handler of jobs."""
        function = self._function if self._is_all_by_name else self._call_by_name
        storable = self._storable

        def call(job: Job[Any]) -> Any:
            result = function(**job.data)
            return result if type(result) in SCALARS else storable(result)

        async def call_async(job: Job[Any]) -> Any:
            result = await function(**job.data)
            return result if type(result) in SCALARS else storable(result)

        return call_async if inspect.iscoroutinefunction(self._function) else call

    def _call_by_name(self, /, **arguments: Any) -> Any:
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return self._function(*bound.args, **bound.kwargs)

    def _storable(self, result: object) -> object:
        """The return annotation can bring back what plain JSON lacks, such as a set or bytes."""
        try:
            check_plain(result)
        except (NeedsCloserLook, TypeError):
            # Failing this, the worker stores it as any handler's result, or says why it cannot.
            with suppress(InvalidType, InvalidValue):
                if self._result_kind is not Any:
                    return msgspec.json.decode(self._result_type.encode(result))
        return result

    def read_result(self, stored: object) -> Any:
        decode = self._decode_result
        try:
            return decode(_encode(stored))
        except Exception as error:
            raise PayloadError(
                f"the result does not fit the return annotation of {self._name!r}: {describe(error)}"
            ) from None

    @cached_property
    def _result_kind(self) -> Any:
        return self._resolve("its result", self._signature.return_annotation)

    @cached_property
    def _decode_result(self) -> Decode:
        return decoder(self._result_kind)

    @cached_property
    def _result_type(self) -> DataType:
        return DataType(self._name, self._result_kind)

    @cached_property
    def _kinds(self) -> dict[str, Any]:
        return {name: self._kind_of(each) for name, each in self._signature.parameters.items()}

    @cached_property
    def _types(self) -> dict[str, DataType]:
        return {
            name: DataType(self._name, kind, f"the argument {name!r}", is_exact=True)
            for name, kind in self._kinds.items()
        }

    @cached_property
    def _scalars(self) -> dict[str, frozenset[object]]:
        def scalars(kind: Any) -> frozenset[object]:
            members = union_members(kind)
            return SCALARS if kind is Any else frozenset(s for s in SCALARS if s in members)

        return {name: scalars(kind) for name, kind in self._kinds.items()}

    def _kind_of(self, parameter: Parameter) -> Any:
        kind = self._resolve(f"the parameter {parameter.name!r}", parameter.annotation)
        if get_origin(kind) is Unpack:
            return get_args(kind)[0]
        if parameter.kind is parameter.VAR_POSITIONAL:
            return tuple[kind, ...]  # type: ignore[valid-type]
        if parameter.kind is parameter.VAR_KEYWORD:
            return dict[str, kind]  # type: ignore[valid-type]
        return kind | None if parameter.default is None and kind is not Any else kind

    def _resolve(self, what: str, annotation: Any) -> Any:
        if annotation is Parameter.empty:
            return Any
        try:
            kind = resolve(annotation, visible_names(self._function) | self._locals)
            if (get_origin(kind) or kind) is Job:
                raise TypeError("a task is not given its Job. Call get_current_job() in it")
            decoder(get_args(kind)[0] if get_origin(kind) is Unpack else kind)
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise InvalidType(
                f"the task {self._name!r} cannot use the annotation of {what}, which must resolve "
                f"at run time to a type that can be read from JSON: {error}"
            ) from None
        return Any if kind is object else kind
