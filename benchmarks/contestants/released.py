"""The last release of conveyor-pg, to show what a change has done to its speed."""

import sys
from pathlib import Path

# Otherwise the checkout would hide the installed release.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]

from benchmarks.contestants.conveyor import Adapter  # noqa: E402, F401
