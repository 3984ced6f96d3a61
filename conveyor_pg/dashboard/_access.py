"""Who may look, and which requests may change anything."""

import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable
from urllib.parse import quote, urlencode, urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from conveyor_pg import InvalidValue
from conveyor_pg.values.pauses import this_user

Verdict = str | Response | None
Authenticate = Callable[[Request], Verdict | Awaitable[Verdict]]

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class TokenAuth:
    """An `authenticate` hook for one shared secret, by default a random one.

    A browser signs in by opening `?token=...`, and a script sends `Authorization: Bearer ...`.
    The history names them `name`, by default this process's user@host.
    """

    def __init__(self, token: str | None = None, *, name: str | None = None) -> None:
        self.token = secrets.token_urlsafe(24) if token is None else token
        if not (len(self.token) >= 16 and self.token.isascii() and self.token.isprintable()):
            raise InvalidValue("the dashboard's token must be at least 16 characters of ASCII")
        self._name = name or f"{this_user()} (dashboard)"
        # Cookies ignore ports, so two dashboards on one host need two names.
        digest = hashlib.sha256(self.token.encode()).hexdigest()
        self._cookie = f"conveyor_pg_{digest[:4]}"

    def _is_token(self, offered: str | None) -> bool:
        return hmac.compare_digest((offered or "").encode(), self.token.encode())

    async def __call__(self, request: Request) -> Verdict:
        if request.method == "GET" and self._is_token(request.query_params.get("token")):
            return self._sign_in(request)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = bearer if scheme.lower() == "bearer" else request.cookies.get(self._cookie)
        if self._is_token(offered):
            return self._name
        raise HTTPException(401, "Open the link with the token that the dashboard printed.")

    def _sign_in(self, request: Request) -> Response:
        """Moves the token from the address bar to a cookie for this folder."""
        page = quote(request.scope["path"].rpartition("/")[2])
        rest = urlencode(
            [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
        )
        response = RedirectResponse(f"./{page}?{rest}".removesuffix("?"), 303)
        is_secure = request.url.scheme == "https"
        response.set_cookie(self._cookie, self.token, path=None, httponly=True, secure=is_secure)
        return response


def refuse_other_sites(request: Request) -> None:
    """Refuses a request from another site. A page cannot forge these headers; scripts send none."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        is_ours = site == "same-origin"
    else:
        is_ours = origin is None or urlsplit(origin).netloc == request.headers.get("host")
    if not is_ours:
        raise HTTPException(403, "This request came from another site.")
    # An HTML form cannot send JSON, which protects a browser that sends neither header.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "Send JSON, with Content-Type: application/json.")
