"""Warnings about input that is valid, but probably not what was meant."""

import re

from conveyor_pg._display import quoted
from conveyor_pg.client.store import Store
from conveyor_pg.values.target import Target


def unknown_names(store: Store, target: Target) -> tuple[str, ...]:
    """For a dry run. When the change is made, the database gives a warning of its own."""
    known = store.get_job_names()
    if target.queue_name is not None and target.queue_name not in known:
        return (f"No job or worker is known for queue {quoted(target.queue_name)}.",)
    names = [known[target.queue_name]] if target.queue_name else known.values()
    if target.job_name is not None and not any(target.job_name in each for each in names):
        return (f"No job or worker is known for {target._replace(group=None)}.",)
    return ()


def missing_units(**durations: object) -> tuple[str, ...]:
    return tuple(
        f"The {what} {text.strip()} has no unit, so it means seconds."
        for what, text in durations.items()
        if isinstance(text, str) and re.fullmatch(r"\s*[\d.]+\s*", text) and text.strip("0. ")
    )
