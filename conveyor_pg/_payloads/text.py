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


class LongNumber(float):
    """A number with more digits than a float holds. It is stored as it was typed."""

    digits: str


def _number(digits: str) -> float:
    number = float(digits)
    if len(digits) > 15 and repr(number) != digits:
        number = LongNumber(number)
        number.digits = digits
    return number


decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number)


def parse_json(what: str, text: str) -> Any:
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"{what} is not JSON: {error}") from None
