"""Each entrant's best setting in each race, remembered between runs."""

import json
import platform

from benchmarks.environments import CACHE

PATH = CACHE / f"tuning-{platform.python_version()}.json"


def _read():
    return json.loads(PATH.read_text()) if PATH.exists() else {}


def recall(key):
    """The list of what was remembered: the best setting, or nothing for one that cannot race."""
    return _read().get(key)


def remember(key, best):
    CACHE.mkdir(exist_ok=True)
    PATH.write_text(json.dumps(_read() | {key: best}, indent=1) + "\n")
