"""Takes safeguards out of a test's own database, to show that a checker notices."""

import re


def rewrite(sql, function, pattern, replacement):
    """Changes the text of a function, and returns the statement that puts it back."""
    [(source,)] = sql("select pg_get_functiondef(%s::regproc)", f"conveyor.{function}")
    assert re.search(pattern, source), f"{function} no longer has {pattern}"
    sql(re.sub(pattern, replacement, source))
    return source
