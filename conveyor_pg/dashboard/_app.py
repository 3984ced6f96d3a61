"""The ASGI app: every request is authenticated, then served from a thread."""

import inspect
import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from conveyor_pg import (
    AsyncStore,
    ConveyorError,
    DatabaseError,
    DatabaseUnavailable,
    InvalidType,
    InvalidValue,
    NotFound,
    SearchTimeout,
    Store,
)
from conveyor_pg.client.actions import Action, LeftAlone, perform
from conveyor_pg.dashboard import _arguments
from conveyor_pg.dashboard._access import HEADERS, Authenticate, refuse_other_sites
from conveyor_pg.dashboard._changes import CHANGES
from conveyor_pg.dashboard._html import render
from conveyor_pg.dashboard._pages import PAGES
from conveyor_pg.dashboard._pages.common import Context
from conveyor_pg.dashboard._reads import READS, as_json

logger = logging.getLogger("conveyor_pg.dashboard")

_UNKNOWN = "It is not known whether this happened. Look before you try again."


class Dashboard:
    """`app.mount("/queues", Dashboard(store, authenticate=who_is_this))`.

    `authenticate(request)`, sync or async, returns the name for the pause history, None to refuse,
    or a response such as a redirect to your login page. To go without, say `allow_anyone=True`.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        *,
        authenticate: Authenticate | None = None,
        allow_anyone: bool = False,
        read_only: bool = False,
    ) -> None:
        if not isinstance(store, Store | AsyncStore):
            raise InvalidType(
                f"Dashboard needs a Store or an AsyncStore, not {type(store).__name__}"
            )
        if callable(authenticate) == (allow_anyone is True):
            raise InvalidValue(
                "the dashboard shows payloads and can pause queues, so give it either "
                "authenticate=, a function from the request to the user's name, or allow_anyone=True"
            )
        self._store = store.sync if isinstance(store, AsyncStore) else store
        self._authenticate: Authenticate = authenticate or (lambda request: "anyone (dashboard)")
        self._read_only = read_only
        self._router = Router(
            [
                *(self._route("/{}", "GET", self._page, page) for page in PAGES),
                *(self._route("/api/{}", "GET", self._read, read) for read in READS),
                *(self._route("/api/{}", "POST", self._change, change) for change in CHANGES),
                Route("/{page}/", _without_slash),
                Route("/api/{page}/", _without_slash, methods=["GET", "POST"]),
                Mount("/static", _Static(directory=Path(__file__).parent / "static")),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def _route(
        self, path: str, method: str, serve: Callable[..., Any], function: Callable[..., object]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            user = None
            try:
                verdict = await self._identify(request)
                if isinstance(verdict, Response):
                    response = verdict
                else:
                    response = await serve(function, request, user := verdict)
            except (ConveyorError, HTTPException) as error:
                response = _refusal(error, path.startswith("/api"), self._session(user))
            response.headers.update(HEADERS)
            return response

        name = function.__name__.replace("_", "-")
        return Route(path.format("" if name == "overview" else name), endpoint, methods=[method])

    async def _identify(self, request: Request) -> str | Response:
        """The user's name, or the hook's own response."""
        verdict = await run_in_threadpool(self._authenticate, request)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        if isinstance(verdict, Response):
            return verdict
        if not verdict:
            raise HTTPException(401, "You are not signed in.")
        if not isinstance(verdict, str):
            raise TypeError(f"authenticate must return a name, not {type(verdict).__name__}")
        return verdict

    def _session(self, user: str | None) -> Context:
        """What the top bar of every page needs."""
        return {"user": user, "read_only": self._read_only or user is None}

    async def _page(self, page: Callable[..., Context], request: Request, user: str) -> Response:
        query = _arguments.from_query(page, request, is_strict=False)

        def html() -> str:
            context = query | page(self._store, **query)
            # These are functions, so that a page reads only what it shows.
            context["known_queues"] = self._store.get_queue_names
            context["live_workers"] = cache(self._store.get_workers)
            return render(page.__name__, context | self._session(user))

        return HTMLResponse(await run_in_threadpool(html))

    async def _read(self, read: Callable[..., object], request: Request, user: str) -> Response:
        query = _arguments.from_query(read, request)

        def reply() -> Response:
            found = read(self._store, **query)
            return found if isinstance(found, Response) else _json(as_json(found))

        return await run_in_threadpool(reply)

    async def _change(self, change: Action, request: Request, user: str) -> Response:
        if self._read_only:
            raise HTTPException(403, "This dashboard is read-only.")
        refuse_other_sites(request)
        body = await _arguments.from_body(change, request)
        try:
            reply = await run_in_threadpool(partial(perform, change, self._store, user, **body))
        except DatabaseUnavailable as error:
            if body.get("dry_run"):
                raise
            raise HTTPException(503, f"{_UNKNOWN} The cause: {error}") from None
        if not body.get("dry_run"):
            # A payload stays out of the log, and so does a filter's piece of one.
            body |= {key: "…" for key in ("data_json", "data", "text") if body.get(key)}
            logger.info("%r did %s with %r", user, change.__name__, body)
        return _json(reply._replace(result=as_json(reply.result))._asdict())


class _Static(StaticFiles):
    """A static file is the same for everyone, so it needs no sign-in."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        try:
            response = await super().get_response(path, scope)
        except HTTPException as error:
            response = Response(status_code=error.status_code)
        response.headers.update(HEADERS | {"Cache-Control": "no-cache"})
        return response


async def _without_slash(request: Request) -> Response:
    """The address is relative, since a proxy may have stripped a prefix."""
    page = quote(request.path_params["page"], safe="")
    query = request.scope["query_string"].decode("latin-1")
    return RedirectResponse(f"../{page}?{query}".removesuffix("?"), headers=HEADERS)


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _refusal(error: ConveyorError | HTTPException, is_api: bool, session: Context) -> Response:
    headers = None
    if isinstance(error, SearchTimeout) and is_api:
        so_far = {"found": as_json(error.found), "after": str(error.after)}
        return _json({"error": str(error), **so_far, "share_done": error.share_done}, 503)
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, str(error.detail), error.headers
    elif isinstance(error, DatabaseError):
        status, message = 403 if error.sqlstate == "42501" else 503, str(error)
    elif isinstance(error, LeftAlone):
        status, message = 409, str(error)
    else:
        status, message = 404 if isinstance(error, NotFound) else 400, str(error)
    if status == 503:  # The driver's own words come on several indented lines.
        message = " ".join(message.split())
    if is_api:
        response = _json({"error": message}, status)
    else:
        context = session | {"status": status, "message": message}
        response = HTMLResponse(render("error", context), status)
    response.headers.update(headers or {})  # such as WWW-Authenticate, from a hook
    return response
