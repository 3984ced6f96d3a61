import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest
from psycopg.conninfo import conninfo_to_dict

from conveyor_pg.embedded import free_port, unprivileged
from tests.support import changed, kill, need, wait_for


@pytest.fixture
def pgbouncer(url, public_folder):
    """Starts PgBouncer in front of the test's database, and returns its URL."""
    program = need(
        shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"), "PgBouncer"
    )
    with ExitStack() as cleanup:

        def start(mode="transaction", extra="", to=url):
            server, port = {"password": "unchecked"} | conninfo_to_dict(to), free_port()
            (public_folder / "users").write_text(f'"{server["user"]}" "{server["password"]}"\n')
            (public_folder / "ini").write_text(
                f"[databases]\n* = host={server['host']} port={server.get('port', 5432)}\n[pgbouncer]\n"
                f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\npool_mode = {mode}\n"
                f"auth_type = scram-sha-256\nauth_file = users\n{extra}\n"
            )
            command = [program, "--quiet", "ini"]
            cleanup.callback(kill, subprocess.Popen(command, cwd=public_folder, **unprivileged()))

            def is_up():
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    return True

            wait_for(is_up)
            return changed(to, host="127.0.0.1", port=port, password=server["password"])

        yield start
