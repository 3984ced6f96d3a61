"""The pause action, on every shard at once."""

from typing import Any

from conveyor_pg._ops import Op
from conveyor_pg.client.actions import Reply, pauses
from conveyor_pg.client.shards import Shards


def pause(shards: Shards, actor: str | None, **arguments: Any) -> dict[str, Reply]:
    def on_shard(name: str) -> Op[Reply]:
        yield from ()  # The action runs its own statements.
        return pauses.pause(shards.stores[name], actor, **arguments)

    return shards._run(shards._set.finish_pause(shards._set.call(on_shard)))
