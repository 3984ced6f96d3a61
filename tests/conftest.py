import base64
import fcntl
import gc
import hashlib
import hmac
import os
import secrets
import signal
import subprocess
import tempfile
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
import pytest

from conveyor_pg import ConveyorError, migrate
from conveyor_pg.embedded import LocalPostgres, find_binaries
from conveyor_pg.testing.fixtures import new_database
from tests.forked_cli import ForkedCli
from tests.support import CLI, ROOT, App, environment, kill, need, pg_program, run

# A shell starts background commands with SIGINT ignored, which the processes we spawn would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Linux shares the cores between sessions, and each PostgreSQL backend has its own.

    In one session, all the tests and their processes would get no more than one busy backend does.
    """
    if hasattr(config, "workerinput"):
        os.setsid()


def is_marked(item, name):
    return item.get_closest_marker(name) is not None


def pytest_collection_modifyitems(items):
    """Slow tests go first, so that a parallel run does not end with one process still at work.

    Those that run alone go last, when they have only short tests to wait for.
    """
    items.sort(key=lambda item: (is_marked(item, "alone"), not is_marked(item, "slow")))
    gc.freeze()  # The collector need not walk everything that has been imported, again and again.


@pytest.hookimpl(wrapper=True, tryfirst=True)  # First, so that the wait is outside the timeout.
def pytest_runtest_protocol(item):
    """A test that is marked `alone` waits for the running tests to end, and keeps new ones out.

    Any two files will do as the locks. Without the door, a stream of tests could overtake it.
    """
    with Path(__file__).open() as room:
        with (ROOT / "pyproject.toml").open() as door:
            fcntl.flock(door, fcntl.LOCK_EX)
            fcntl.flock(room, fcntl.LOCK_EX if is_marked(item, "alone") else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            fcntl.flock(room, fcntl.LOCK_UN)  # A process that the test forked may hold it open.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log a lone surrogate, which xdist cannot send between its processes."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


def docker_answers():
    import docker

    try:
        return docker.from_env(timeout=3).ping()
    except Exception:
        return False


def make_signing_in_cheap(server):
    """Stores the random password hashed once, not 4,096 times, for thousands of connections."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", server.password.encode(), salt, 1)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    server_key = hmac.digest(salted, b"Server Key", "sha256")
    parts = [base64.b64encode(part).decode() for part in (salt, stored_key, server_key)]
    with psycopg.connect(server.url) as admin:
        admin.execute("alter role postgres password 'SCRAM-SHA-256$1:{}${}:{}'".format(*parts))


@pytest.fixture(scope="session")
def server_url():
    """TEST_DATABASE_URL (a superuser's), else a container, else a local server."""
    if given := os.environ.get("TEST_DATABASE_URL"):
        yield given
    elif not os.environ.get("CONVEYOR_PG_BIN") and docker_answers():
        from testcontainers.postgres import PostgresContainer

        with PostgresContainer("postgres:18", driver=None) as container:
            yield container.get_connection_url()
    else:
        with LocalPostgres(settings={"fsync": "off", "max_connections": 300}) as server:
            make_signing_in_cheap(server)
            yield server.url


@pytest.fixture(scope="session")
def template(server_url):
    with new_database(server_url) as url:
        migrate(url, schema="conveyor")
        yield psycopg.conninfo.conninfo_to_dict(url)["dbname"]


@pytest.fixture(autouse=True)
def no_ambient_database(monkeypatch):
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)


@pytest.fixture
def empty_url(server_url):
    with new_database(server_url) as url:
        yield url


@pytest.fixture
def url(server_url, template):
    with new_database(server_url, f"template {template} strategy file_copy") as url:
        yield url


class Sql(psycopg.Connection):
    def __call__(self, query, *params):
        cursor = self.execute(query, params or None)
        return cursor.fetchall() if cursor.description else cursor.rowcount

    def value(self, query, *params):
        return self(query, *params)[0][0]


@pytest.fixture
def sql(url):
    with Sql.connect(url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def console(url):
    """A second connection, whose transaction stays open until the test commits it."""
    connection = Sql.connect(url)
    yield connection
    connection.close()


@pytest.fixture(params=["sync", "async"])
def app(url, request):
    made = App(url, request.param)
    with made.cleanup:
        yield made


@pytest.fixture
def sync_app(url):
    """For behaviour that lives in the database, or in code that both APIs share."""
    made = App(url)
    with made.cleanup:
        yield made


@pytest.fixture
def queue(app):
    return app.queue()


@pytest.fixture
def psql(url):
    def psql(script, as_url=url):
        return run([pg_program("psql"), "-XAtq", "-v", "ON_ERROR_STOP=1", as_url], stdin=script)

    return psql


@pytest.fixture(scope="session")
def forked_cli():
    with closing(ForkedCli()) as forked:
        yield forked


@pytest.fixture
def cli(url, forked_cli):
    def cli(*arguments, as_url=url, cwd=ROOT, stdin="", **env):
        if env:  # The interpreter reads some variables only as it starts.
            return run([*CLI, *arguments], as_url, cwd=cwd, stdin=stdin, **env)
        return forked_cli.run(arguments, environment(as_url), cwd, stdin)

    return cli


@pytest.fixture
def new_role(server_url):
    """Ask for this before `url`: a role can be dropped only after its database."""
    with psycopg.connect(server_url, autocommit=True) as admin, ExitStack() as cleanup:

        def new_role(password="secret", name=None):
            name = name or f"conveyor_test_{secrets.token_hex(4)}"
            role = psycopg.sql.Identifier(name)
            admin.execute(
                psycopg.sql.SQL("create role {} login password {}").format(role, password)
            )
            cleanup.callback(admin.execute, psycopg.sql.SQL("drop role {}").format(role))
            return name

        yield new_role


@pytest.fixture
def spawn(url, tmp_path):
    """Starts `conveyor-pg worker` on a module with the given source, in `tmp_path`."""
    with ExitStack() as cleanup:

        def spawn(source, *arguments, as_url=url):
            module = f"app_{secrets.token_hex(4)}"
            prelude = "import asyncio, os, signal, time\nfrom conveyor_pg import *\n"
            (tmp_path / f"{module}.py").write_text(prelude + textwrap.dedent(source))
            log_path = tmp_path / f"{module}.log"
            process = subprocess.Popen(
                [*CLI, "worker", f"{module}:worker", *arguments],
                cwd=tmp_path,
                env=environment(as_url),
                stderr=cleanup.enter_context(log_path.open("w")),
            )
            process.log = log_path.read_text
            cleanup.callback(kill, process)
            return process

        yield spawn


@pytest.fixture(scope="session")
def local_binaries():
    """For tests that need a server of their own."""
    try:
        return find_binaries()
    except ConveyorError:
        need(None, "a PostgreSQL server")


@pytest.fixture
def public_folder():
    """Unlike `tmp_path`, a server that root starts can reach it."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)
