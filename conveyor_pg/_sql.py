"""Points SQL that is written for the schema `conveyor` at the schema of one install."""

import os
import re

from conveyor_pg.errors import InvalidValue

DEFAULT_SCHEMA = "conveyor"
REVISION = "0002"  # the oldest schema revision that this code can run on

_MENTION = re.compile(r"'conveyor'|\bconveyor\b(?!-)")


class Schema:
    def __init__(self, name: str | None = None) -> None:
        if name is None:
            name = os.environ.get("CONVEYOR_SCHEMA") or DEFAULT_SCHEMA
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= 63):
            raise InvalidValue(f"schema must be 1 to 63 bytes of printable text, not {name!r}")
        self.name = name
        self.is_default = name == DEFAULT_SCHEMA

        # Unicode escapes leave nothing that a quote, a dollar quote or a driver's placeholder
        # syntax could misread, wherever in a statement the name lands.
        escaped = re.sub(r"\W", lambda char: f"\\+{ord(char[0]):06X}", name, flags=re.ASCII)
        prefix = "" if escaped == name else "U&"
        self._identifier = f'{prefix}"{escaped}"'
        self._literal = f"{prefix}'{escaped}'"
        self._rendered: dict[str, str] = {}

    def render(self, sql: str) -> str:
        if self.is_default:
            return sql
        if sql not in self._rendered:
            self._rendered[sql] = _MENTION.sub(
                lambda mention: self._literal if "'" in mention[0] else self._identifier, sql
            )
        return self._rendered[sql]
