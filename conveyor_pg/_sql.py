"""Points SQL that is written for the schema `conveyor` at the schema of one install."""

import hashlib
import os
import re

from conveyor_pg.errors import InvalidValue

DEFAULT_SCHEMA = "conveyor"
REVISION = "0002"  # the oldest schema revision that this code can run on

# Each schema has its own channel for job events. Release 0.1 listens on one that is named after the
# MD5 digest of the schema's name. A FIPS server cannot compute that, so it is written into the SQL.
JOB_EVENTS_CHANNEL = "conveyor_pg_bf36d0af0da5bf9522ffaae29c4ccb24"

_MENTION = re.compile(rf"'conveyor'|\bconveyor\b(?!-)|{JOB_EVENTS_CHANNEL}")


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
            self._rendered[sql] = _MENTION.sub(self._replace, sql)
        return self._rendered[sql]

    def _replace(self, mention: re.Match[str]) -> str:
        if mention[0] == JOB_EVENTS_CHANNEL:
            digest = hashlib.md5(self.name.encode(), usedforsecurity=False).hexdigest()
            return f"conveyor_pg_{digest}"
        return self._literal if "'" in mention[0] else self._identifier
