"""Reading a database URL as people write it, for libpq, SQLAlchemy or asyncpg.

libpq does the parsing. This file deals with what libpq would refuse, or would silently misread.
"""

import re
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

import psycopg
from psycopg.conninfo import conninfo_to_dict

from conveyor_pg.errors import InvalidValue

# The password runs to the last @ before the query, so it may hold a raw @, % or /.
_URL = re.compile(
    r"postgres(?:ql)?(?P<driver>\+\w+)?://"
    r"(?:(?P<credentials>(?P<user>[^:/?]*)(?::(?P<password>(?:(?!\?\w+=).)*))?)@)?"
    r"(?P<rest>(?P<hosts>[^/?]*)(?P<path>[^?]*)(?:\?(?P<query>.*))?)",
    re.DOTALL,
)
# What was taken for a user and a password, if it could as well be a host and the start of a path.
_ENDS_IN_A_PATH = re.compile(r".*@.*/|[^/]*(:\d+(,[^/]*)?|\])/", re.DOTALL)
_HOSTS = re.compile(r"((\[[^]]*\]|[^:,]*)(:\d*)?(,|$))*")
_HOST_AND_PORT = re.compile(r"\[(.*)\](?::(\d+))?|([^:]*):(\d+)")
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
# These tune another driver's statement cache, and say nothing of where or how to connect.
_FOR_OTHER_DRIVERS = {"pgbouncer", "prepared_statement_cache_size", "statement_cache_size"}


def parse_url(url: str) -> dict[str, Any]:
    url, credentials = url.strip(), {}
    may_quote_a_password = "@" in url.partition("?")[2]
    try:
        if match := _URL.fullmatch(url):
            credentials = {key: _unescape(match[key]) for key in ("user", "password") if match[key]}
            url = "postgresql://" + _without_credentials(match)
        return credentials | conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError) as error:
        # libpq quotes the text that it cannot read, which may be part of a password.
        option = re.search(r'invalid URI query parameter: "\w+"', str(error))
        cause = f" ({option[0]})" if option and not may_quote_a_password else ""
        raise InvalidValue(
            f"the database URL cannot be read{cause}. Write it as "
            "postgresql://user:password@host:port/dbname or as libpq's key=value pairs"
        ) from None


def _unescape(credential: str) -> str:
    try:
        return unquote(credential, errors="strict")
    except UnicodeError:
        raise _ambiguous("write a % in the user or the password as %25") from None


def _without_credentials(url: re.Match[str]) -> str:
    if not url["path"] and _ENDS_IN_A_PATH.match(url["credentials"] or ""):
        raise _ambiguous("write an @ in the database's name as %40, and a / in the password as %2F")
    if url["credentials"] is None and not _HOSTS.fullmatch(url["hosts"]):
        return url["rest"]  # The password has a "?name=" in it, which libpq can read.
    decode = unquote_plus if url["driver"] else unquote  # SQLAlchemy writes a space as +.
    pairs = [pair.partition("=") for pair in (url["query"] or "").split("&") if pair]
    options = _for_libpq([(key, decode(value, errors="strict")) for key, _, value in pairs])
    query = "&".join(f"{key}={quote(value, safe='')}" for key, value in options.items())
    # With no path, libpq would take an @ in the query for the end of a password.
    return f"{url['hosts']}{url['path'] or '/'}?{query}"


def _for_libpq(pairs: list[tuple[str, str]]) -> dict[str, str]:
    options = {key: value for key, value in pairs if key not in _FOR_OTHER_DRIVERS}
    if (ssl := options.pop("ssl", None)) is not None:
        mode = _SSL_MODES.get(ssl.lower(), ssl.lower().replace("_", "-"))
        if options.setdefault("sslmode", mode) != mode:
            raise _ambiguous("ssl= and sslmode= disagree, so give only one")
    for listed in options.keys() & {"host", "hostaddr", "port"}:  # libpq would keep only the last.
        options[listed] = ",".join(value for key, value in pairs if key == listed)
    if "host" in options:
        hosts, ports = zip(*map(_split_host, options["host"].split(",")), strict=True)
        options["host"] = ",".join(hosts)
        if any(ports) and options.setdefault("port", ",".join(ports)) != ",".join(ports):
            raise _ambiguous("give the ports either in host= or in port=")
    return options


def _split_host(text: str) -> tuple[str, str]:
    match = _HOST_AND_PORT.fullmatch(text)
    return (match[1] or match[3] or "", match[2] or match[4] or "") if match else (text, "")


def _ambiguous(advice: str) -> InvalidValue:
    return InvalidValue(f"the database URL can be read in two ways: {advice}")
