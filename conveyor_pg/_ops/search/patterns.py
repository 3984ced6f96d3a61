"""A regular expression that finds text in any letter case.

The server's own `lower` and `~*` know only ASCII in a database whose locale is C, so each letter's
forms are spelt out. They are alternatives, not bracketed sets, which SQL_ASCII would split into bytes.
"""

import re
import string
from functools import cache

# Payloads are searched as JSON text, in which these characters are escaped.
_IN_JSON = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def _fold(text: str) -> str:
    """As `casefold`, but Turkish's dotted and dotless forms of I all count as one letter."""
    dotted, dotless = "i\N{COMBINING DOT ABOVE}", "\N{LATIN SMALL LETTER DOTLESS I}"
    return text.casefold().replace(dotted, "i").replace(dotless, "i")


@cache
def _other_forms() -> dict[str, list[str]]:
    """For folded text, the characters that fold to it: "ss" has the two sharp esses."""
    forms = {plain: [escaped] for plain, escaped in _IN_JSON.items()}
    for char in map(chr, range(0x1F000)):  # No later character has a case.
        if (char.casefold() != char or char.upper() != char) and (folded := _fold(char)) != char:
            forms.setdefault(folded, []).append(char)
    return forms


def _escape(text: str) -> str:
    return "".join(f"\\{char}" if char in string.punctuation else char for char in text)


def _any_form(piece: str) -> str:
    itself = _escape(piece) if len(piece) == 1 else "".join(map(_any_form, piece))
    return f"(?:{'|'.join([itself, *map(_escape, _other_forms().get(piece, ()))])})"


def pattern_for(text: str) -> str:
    longer = sorted((piece for piece in _other_forms() if len(piece) > 1), key=len, reverse=True)
    return "".join(map(_any_form, re.findall("|".join([*longer, "."]), _fold(text), re.DOTALL)))
