"""Prints pip constraints that pin each dependency of users to the lowest version that we declare."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for_users = [extras[name] for name in extras if name not in ("test", "lint", "bench", "docs")]
for requirements in (project["dependencies"], *for_users):
    for requirement in requirements:
        print("==".join(re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement).groups()))
