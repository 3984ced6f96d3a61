"""Measures a value before it is encoded, as a small object can stand for gigabytes of JSON.

A walk stops as soon as the limit is used up. It counts less than the JSON will take, so the exact
size is checked after encoding.
"""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from enum import Enum
from typing import Any

from conveyor_pg._payloads.classes import ARRAYS, layout_of

MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 200


class NeedsCloserLook(Exception):
    """The value is not plain JSON, or is near a limit."""


class TooLarge(Exception):
    pass


def check_plain(value: object, depth: int = 0) -> None:
    """Raises unless it has only JSON's own types, and is within the limits.

    Every add runs this, so it goes a level at a time, and calls nothing for each item.
    """
    room, level = MAX_BYTES, [value]
    while level:
        below: list[Any] = []
        item: Any
        for item in level:
            kind = type(item)
            if kind is str:
                room -= len(item)
            elif kind is int:
                if item > 999_999_999 or item < -999_999_999:
                    room -= item.bit_length() >> 2
            elif kind is dict:
                # join() is a TypeError unless every key is a string.
                room -= len("".join(item)) + 5 * len(item)
                if room < 0 or depth >= MAX_DEPTH:
                    raise NeedsCloserLook
                below += item.values()
            elif kind is list or kind is tuple:
                room -= 2 * len(item)
                if room < 0 or depth >= MAX_DEPTH:
                    raise NeedsCloserLook
                below += item
            elif kind is float:
                if not -1e16 < item < 1e16:
                    raise NeedsCloserLook
            elif kind is not bool and item is not None:
                raise NeedsCloserLook
        level = below
        depth += 1
    if room < 0:
        raise NeedsCloserLook


def measure(items: Iterable[Any], room: int, depth: int, seen: dict[int, tuple[int, Any]]) -> int:
    """Takes the bytes that are left, and returns what is left after `items`, of whatever types.

    `seen` has the sizes of large parts, so that one which is repeated is walked only once.
    """
    for item in items:
        kind = type(item)
        if kind is str or isinstance(item, (str, bytes, bytearray, memoryview)):
            room -= len(item) + 2
        elif isinstance(item, int):
            room -= (item.bit_length() >> 2) or 1
        elif kind is float or item is None:
            room -= 3
        elif id(item) in seen:
            room -= seen[id(item)][0]
        else:
            if depth > MAX_DEPTH:
                raise RecursionError
            before, room = room, measure(_parts(item), room - 2, depth + 1, seen)
            if before - room > 1000:
                seen[id(item)] = before - room, item
        if room < 0:
            raise TooLarge
    return room


def _parts(value: Any) -> Iterable[Any]:
    if layout := layout_of(type(value)):
        return [getattr(value, name, 0) for name in layout.stored]
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, ARRAYS):
        return value
    if isinstance(value, Iterator):
        raise TypeError("an iterator, which may never end")
    if isinstance(value, Decimal):
        return [str(value)]
    return [value.value] if isinstance(value, Enum) else ()
