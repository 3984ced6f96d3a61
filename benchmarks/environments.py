"""Each peer's pinned release, installed in a folder of its own under `.cache`."""

import os
import platform
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache"
OURS = "conveyor"
PEERS = {
    "pgqueuer": ["pgqueuer[asyncpg]==1.6.0"],
    "awa": ["awa-pg==0.6.9"],
    "oban": ["oban==0.7.0"],
    "bullmq": ["bullmq[postgres]==3.4.4"],
    "procrastinate": ["procrastinate==3.10.0"],
    "dbos": ["dbos==3.9.0"],
    "celery": ["celery[redis,gevent]==5.7.0", "hiredis"],
    "graphile": ["graphile-worker@0.18.0"],
}
REQUIREMENTS = PEERS | {"released": [f"conveyor-pg @ git+{ROOT.resolve().as_uri()}@d613aa7"]}


def variables_for(contestant):
    """PYTHONPATH would put this checkout's packages in front of a peer's own."""
    return {k: v for k, v in os.environ.items() if k != "PYTHONPATH" or contestant == OURS}


def missing_for(contestant):
    """What this machine lacks to run the contestant, if anything."""
    if contestant == "oban" and sys.version_info < (3, 12):
        return "Python 3.12"
    if contestant == "celery" and not shutil.which("redis-server"):
        return "redis-server on the PATH"
    if contestant == "graphile" and not (shutil.which("npm") and _node_version() >= [22, 18]):
        return "Node.js 22.18 or later, and npm, on the PATH"
    return None


def _node_version():
    banner = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout
    return [int(part) for part in re.findall(r"\d+", banner)]


def python_for(contestant):
    """Installs the contestant if need be, and returns the Python that runs its adapter."""
    if contestant == OURS:
        return sys.executable
    packages = REQUIREMENTS[contestant]
    if is_node := contestant == "graphile":
        folder, python = CACHE / contestant, sys.executable
        command = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--prefix", folder]
    else:
        folder = CACHE / f"{contestant}-{platform.python_version()}"
        python = folder / "bin/python"
        command = [python, "-m", "pip", "install", "uvloop", "psycopg[binary]"]
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        if not is_node:
            venv.create(folder, with_pip=True, clear=True)
        variables = variables_for(contestant)
        subprocess.run([*command, "--quiet", *packages], env=variables, stdout=2, check=True)
        stamp.write_text(" ".join(packages))
    return python
