"""The example's settings, with more to test against."""

import json
import os

from config import settings as example

DEBUG, SECRET_KEY, DEFAULT_AUTO_FIELD = True, example.SECRET_KEY, example.DEFAULT_AUTO_FIELD
INSTALLED_APPS = ["conveyor_pg.contrib.django", "shop"]
DATABASES = {
    "default": example.DATABASES["default"],
    "lite": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
DATABASES["default"]["OPTIONS"] |= json.loads(os.environ.get("MORE_OPTIONS", "{}"))
if "pool" in DATABASES["default"]["OPTIONS"]:
    DATABASES["default"]["CONN_MAX_AGE"] = 0

_BACKEND = "conveyor_pg.contrib.django.backend.ConveyorBackend"
_OPTIONS = {"packages": ["tests"]}
if hasattr(example, "TASKS"):
    TASKS = {
        "default": {"BACKEND": _BACKEND, "QUEUES": ["default", "slow"], "OPTIONS": _OPTIONS},
        "retrying": {
            "BACKEND": _BACKEND,
            "OPTIONS": _OPTIONS | {"max_attempts": 2, "backoff": "1h"},
        },
        "hasty": {"BACKEND": _BACKEND, "OPTIONS": _OPTIONS | {"timeout": "10ms"}},
    }
