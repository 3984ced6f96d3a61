"""The last release of conveyor-pg, to show what a change has done to its speed."""

import sys
from pathlib import Path

sys.path.remove(str(Path.cwd()))  # Otherwise the checkout would hide the installed release.

from benchmarks.contestants.conveyor import Adapter  # noqa: F401
