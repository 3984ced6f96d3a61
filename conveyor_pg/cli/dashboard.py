"""Serving the dashboard by itself."""

import os
from urllib.parse import quote

import click

from conveyor_pg import ConveyorError, Store
from conveyor_pg.cli.app import main, with_store
from conveyor_pg.cli.endpoints import listen


@main.command()
@click.option("--port", default=8642, type=click.IntRange(0, 65535), help="0 picks a free one.")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@click.option("--name", help="Who the history names. By default, you.")
@with_store
def dashboard(store: Store, port: int, host: str, read_only: bool, name: str | None) -> None:
    """Serve the web dashboard, and print the link that signs you in.

    Its token is random, unless CONVEYOR_DASHBOARD_TOKEN is set.
    """
    try:
        import uvicorn

        from conveyor_pg.dashboard import Dashboard, TokenAuth
    except ImportError as error:
        raise ConveyorError(
            f'{error}: the dashboard needs its extra. In a clone, pip install ".[dashboard]"'
        ) from None
    auth = TokenAuth(os.environ.get("CONVEYOR_DASHBOARD_TOKEN") or None, name=name)
    store.get_pauses()  # If there is no database, this fails before the server starts.
    listener, url = listen(host, port)
    click.echo(f"{url}/?token={quote(auth.token, safe='')}")
    app = Dashboard(store, authenticate=auth, read_only=read_only)
    # There is no access log, because it would record the token.
    config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False)
    uvicorn.Server(config).run([listener])
