"""What is shipped: the wheel, the image's recipe, and the shape of the API."""

import inspect
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
import yaml

import conveyor_pg
from conveyor_pg._sql import REVISION
from tests.conftest import Sql
from tests.support import ROOT, environment, run, wait_for


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `bin` of an environment with the wheel, built from an sdist of what the Dockerfile copies."""
    folder = tmp_path_factory.mktemp("installed")
    source = folder / "source"
    source.mkdir()
    for line in re.findall(
        r"^COPY (?!--from)(.*) \S+$", (ROOT / "docker/Dockerfile").read_text(), re.M
    ):
        for name in line.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    built = run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source])
    assert built.returncode == 0, built.stdout + built.stderr
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    done = run(
        [
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "--no-deps",
            *folder.glob("*.whl"),
        ]
    )
    assert done.returncode == 0, done.stderr
    # The dependencies come from this environment, but not its editable install.
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python.parent


@pytest.mark.slow
@pytest.mark.xdist_group("wheel")
def test_plain_alembic_can_use_the_wheels_revisions(installed, empty_url, tmp_path):
    [ini] = re.findall(
        r"```ini\n(.*?)```", (ROOT / "docs/operations/upgrading.md").read_text("utf-8"), re.S
    )
    (tmp_path / "alembic.ini").write_text(ini)
    python = installed / "python"
    where = run(
        [python, "-c", "import conveyor_pg; print(conveyor_pg.__file__)"], cwd=tmp_path
    ).stdout
    assert where.startswith(str(installed.parent))
    assert (
        run([python, "-m", "alembic", "upgrade", "head"], empty_url, cwd=tmp_path).returncode == 0
    )
    assert REVISION in run([python, "-m", "alembic", "current"], empty_url, cwd=tmp_path).stdout


@pytest.mark.slow
@pytest.mark.xdist_group("wheel")
def test_the_compose_files_commands_work_on_the_wheel(installed, empty_url):
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    cli, folder = installed / "conveyor-pg", installed.parent.parent / "source"
    image = folder.parent / "app"
    shutil.copytree(folder / "examples", image / "examples")
    assert run([cli, *services["migrate"]["command"]], empty_url, cwd=image).returncode == 0
    run([cli, "add", "emails", "send-email", '{"to": "ada"}'], empty_url, cwd=image)
    *command, port = services["worker"]["command"]
    _, _, *check, script = services["worker"]["healthcheck"]["test"]
    with (
        subprocess.Popen(
            [cli, *command, "0"],  # any free port, in place of the container's own
            env=environment(empty_url),
            cwd=image,
            stderr=subprocess.PIPE,
            text=True,
        ) as worker,
        Sql.connect(empty_url, autocommit=True) as sql,
    ):
        try:
            assert port in script
            script = script.replace(port, worker.stderr.readline().rpartition(":")[2].strip())
            assert wait_for(lambda: sql.value("select result from conveyor.jobs")) == {
                "sent": "ada"
            }
            assert run([installed / "python", *check, script]).returncode == 0
        finally:
            worker.terminate()
            worker.communicate()
    assert worker.returncode == 0


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
@pytest.mark.slow
@pytest.mark.xdist_group("wheel")
def test_a_users_program_type_checks_against_the_wheel(installed, tmp_path, checker):
    source = (ROOT / "tests/typing/user.py").read_text("utf-8")
    (tmp_path / "user.py").write_text(f"# pyright: strict\n{source}")
    options = ["--strict", "--python-executable"] if checker == "mypy" else ["--pythonpath"]
    command = [sys.executable, "-m", checker, *options, installed / "python", "user.py"]
    report = run(command, cwd=tmp_path, PYRIGHT_PYTHON_IGNORE_WARNINGS="1").stdout
    wrong = {n for n, line in enumerate(source.splitlines(), 2) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"user.py:(\d+):.* error", report))) == wrong, report


@pytest.mark.slow
@pytest.mark.xdist_group("wheel")
def test_the_wheel_has_every_file_of_the_package(installed):
    [packages] = installed.parent.glob("lib/*/site-packages")

    def files(folder):
        found = [path for path in folder.rglob("*.*") if "__pycache__" not in path.parts]
        return {path.relative_to(folder).as_posix() for path in found}

    revisions = {f"migrations/{name}" for name in files(ROOT / "migrations")}
    assert files(packages / "conveyor_pg") == files(ROOT / "conveyor_pg") | revisions


def test_importing_loads_nothing_heavy():
    script = "import sys, conveyor_pg; print(*sys.modules)"
    loaded = set(run([sys.executable, "-c", script]).stdout.split())
    assert "psycopg" in loaded and not loaded & {
        "sqlalchemy",
        "alembic",
        "click",
        "rich",
        "pydantic",
        "starlette",
        "django",
        "pytest",
    }


@pytest.mark.parametrize(
    "name", ["Store", "Queue", "Task", "Definition", "Worker", "WorkerGroup", "Shards"]
)
def test_the_twins_have_the_same_documented_methods_and_arguments(name):
    def surface(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        public = {key: method for key, method in methods if key == "__init__" or key[0] != "_"}
        assert all(method.__doc__ for key, method in public.items() if key != "__init__")
        return {
            key: re.sub("Async|async_", "", str(inspect.signature(method)))
            for key, method in public.items()
        }

    assert surface(getattr(conveyor_pg, name)) == surface(getattr(conveyor_pg, f"Async{name}"))
