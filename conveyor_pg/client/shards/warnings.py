"""Which of the shards' warnings are true of them all together."""

import re

# The warnings of `conveyor.warn_if_unknown` and `conveyor.warn_if_unknown_group`.
_UNKNOWN = re.compile(r"the \w+ stands, but no job (?:or worker )?is known for (queue |group )?")


def merge_warnings(by_shard: list[list[str]]) -> list[str]:
    """A queue, a name or a group is unknown only if every shard has said so."""
    others: list[str] = []
    unknown: list[dict[str, str]] = []
    for heard in by_shard:
        unknown.append({})
        for text in heard:
            if match := _UNKNOWN.match(text):
                unknown[-1][(match[1] or "name").strip()] = text
            else:
                others.append(text)
    for part in ("queue", "name", "group"):
        texts = [each[part] for each in unknown if part in each]
        if texts and all(part in each or "queue" in each for each in unknown):
            others.append(max(texts, key=len))  # The longest has a suggestion, if any has.
    return list(dict.fromkeys(others))
