"""What each shard is called in results and errors. No name shows a user or a password."""

from collections.abc import Sequence

from conveyor_pg._db.endpoint import Url
from conveyor_pg._sql import Schema
from conveyor_pg._url import parse_url
from conveyor_pg.errors import InvalidValue


def name_shards(given: Sequence[tuple[Url, str | None]]) -> list[str]:
    """Names each URL and schema as host:port/dbname, or by its place if the URL is not yet known."""
    names: list[str] = []
    seen: list[object] = []
    for place, (url, schema) in enumerate(given, 1):
        params = parse_url(url) if isinstance(url, str) else {}
        host = params.get("host") or params.get("hostaddr") or params.get("service", "")
        port, dbname = params.get("port"), params.get("dbname")
        name = host + (f":{port}" if port else "") + (f"/{dbname}" if dbname else "")
        name = name or f"shard {place}"
        if schema is not None and not Schema(schema).is_default:
            name += f" (schema {schema})"
        # A pooler may choose the database by the user or the options, so those tell shards apart.
        identity = params | {"password": None} if params else url, Schema(schema).name
        if identity in seen:
            raise InvalidValue(
                f"shards {seen.index(identity) + 1} and {place} are the same database, {name}: "
                "give each shard once"
            )
        seen.append(identity)
        names.append(f"{name} (shard {place})" if name in names else name)
    return names
