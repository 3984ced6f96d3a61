"""Reads the jobs of `add --file`, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from conveyor_pg import InvalidValue, NewJob, _checks
from conveyor_pg._payloads.text import decoder
from conveyor_pg.client.export import INCOMPLETE
from conveyor_pg.values.job import FINISHED

_NOT_OPTIONS = {"queue_name", "children", "on_child_failure"}
_ONLY_IN_EXPORTS = {"id", "state", "attempt", "created_at"}
_KEPT_FROM_EXPORTS = {
    "name", "data", "priority", "max_attempts", "group", "ordered", "dedup_key", "meta", "expires_at"
}  # fmt: skip
_MAX_JOB_CHARS = 32 * 1024 * 1024  # a payload's limit, and as much again for spaces and escapes
_BLOCK_CHARS = 1024 * 1024
_LONGEST_TOKEN = 10

_spaces = re.compile(r"\s*")


class JobFile:
    """JSON objects, either one after another, as in JSON Lines, or in one array."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text, self._at, self._line = "", 0, 1
        self.lines: list[int] = []
        """Where each job so far begins."""
        self.is_array = False

    def __iter__(self) -> Iterator[NewJob]:
        self.is_array = self._take("[")
        while not self._is_at_end():
            self.lines.append(self._line)
            yield _new_job(self._value())

    def _is_at_end(self) -> bool:
        if not self.is_array:
            return not self._peek()
        if self._take("]"):
            if not self._peek():
                return True
            problem = "there is more after the array"
        elif not self.lines or self._take(","):
            self._peek()
            return False
        else:
            problem = "expected ',' or ']'"
        self.is_array = False
        self.lines.append(self._line)
        raise InvalidValue(f"malformed JSON ({problem})")

    def _value(self) -> Any:
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos + _LONGEST_TOKEN >= len(self._text)
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise InvalidValue(f"malformed JSON ({error.msg})") from None
            except (ValueError, RecursionError) as error:
                raise InvalidValue(f"malformed JSON ({error})") from None
            else:
                self._advance(end)
                return value

    def _peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._advance(_spaces.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        is_next = self._peek() == character
        self._at += is_next
        return is_next

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        unread = self._text[self._at :]
        if len(unread) >= _MAX_JOB_CHARS:
            raise InvalidValue("this job is larger than the limit of 16 MiB of JSON")
        more = self._file.read(max(_BLOCK_CHARS, min(len(unread), _MAX_JOB_CHARS - len(unread))))
        self._text, self._at = unread + more, 0
        return bool(more)


def _from_export(fields: dict[str, Any]) -> dict[str, Any]:
    """What a new copy of an exported job is given. Its history and its place in a flow stay behind."""
    kept = {key: value for key, value in fields.items() if key in _KEPT_FROM_EXPORTS}
    if fields["state"] == "delayed" and fields.get("started_at") is None:
        kept["run_at"] = fields.get("run_at")
    if fields["state"] in FINISHED:  # Its key would make a duplicate of the job that has it now.
        kept.pop("dedup_key", None)
    return kept


def _new_job(fields: Any) -> NewJob:
    if isinstance(fields, dict) and str(fields.get("error")).startswith(INCOMPLETE):
        raise InvalidValue("the export that wrote this file did not finish")
    if not isinstance(fields, dict) or "name" not in fields:
        raise InvalidValue('each job must be an object with a "name"')
    if fields.keys() >= _ONLY_IN_EXPORTS:
        fields = _from_export(fields)
    for field in fields.keys() & _NOT_OPTIONS:
        raise InvalidValue(f"a file cannot set {field!r}")
    if type(group := fields.get("group")) in (int, float):
        raise InvalidValue(f"the group {group!r:.40} is a number: write it in quotes")
    for field in ("run_at", "expires_at"):
        if isinstance(fields.get(field), str):
            fields[field] = _checks.parse_moment(field, fields[field])
    new = NewJob(fields.pop("name"), fields.pop("data", None))
    # Data frames export whole numbers as 2.0, so those become integers. add_bulk checks the rest.
    options = {
        key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in fields.items()
    }
    new.options = options  # type: ignore[assignment]
    return new
