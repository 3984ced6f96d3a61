"""Splits a SQL script into its statements."""

import re
from collections.abc import Iterator

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_TOKEN = re.compile(
    rf"""
      --[^\n]* | /\*
    | [eE]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*"
    | (?P<tag>\$(?:[{_LETTER}][{_LETTER}0-9]*)?\$) .*? (?P=tag)
    | [{_LETTER}][{_LETTER}0-9$]*
    | \S
    """,
    re.DOTALL | re.VERBOSE,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")


def split(script: str) -> list[str]:
    """Each statement, with the comments that come before it and without its semicolon."""
    statements, start, end, depth, previous = [], 0, 0, 0, ""
    for token in _tokens(script):
        word = token[0].lower()
        if word == ";" and depth == 0:
            if end > start:
                statements.append(script[start:end].strip())
            start = token.end()
        elif word in ("(", "case") or (previous, word) == ("begin", "atomic"):
            depth += previous != "."  # after a dot, a keyword is a column's name
        elif word in (")", "end") and depth > 0:
            depth -= previous != "."
        previous, end = word, token.end()
    if end > start:
        statements.append(script[start:end].strip())
    return statements


def without_comments(statement: str) -> str:
    """The statement from its first word on."""
    return statement[next(_tokens(statement)).start() :]


def _tokens(script: str) -> Iterator[re.Match[str]]:
    """Words, quoted texts and punctuation, but no comments."""
    position = 0
    while token := _TOKEN.search(script, position):
        position = token.end()
        if token[0] == "/*":
            depth = 1  # these comments nest
            while depth and (edge := _COMMENT_EDGE.search(script, position)):
                depth += 1 if edge[0] == "/*" else -1
                position = edge.end()
        elif not token[0].startswith("--"):
            yield token
