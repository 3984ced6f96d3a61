"""JSON that a person types or edits."""

import json
from typing import Any

from conveyor_pg.errors import InvalidValue


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r:.40} is given twice")
        fields[key] = value
    return fields


decoder = json.JSONDecoder(object_pairs_hook=_object)


def parse_json(what: str, text: str) -> Any:
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"{what} is not JSON: {error}") from None
