"""What the command line does on every shard at once."""

from collections.abc import Callable
from typing import Any

from conveyor_pg._ops import Op, T
from conveyor_pg.client.actions import Reply, pauses
from conveyor_pg.client.shards import Shards
from conveyor_pg.client.shards.calls import Calls


def pause(shards: Shards, actor: str | None, **arguments: Any) -> dict[str, Reply]:
    def on_shard(name: str) -> Op[Reply]:
        yield from ()  # The action runs its own statements.
        return pauses.pause(shards.stores[name], actor, **arguments)

    return shards._run(shards._set.finish_pause(shards._set.call(on_shard)))


def call_each(shards: Shards, call: Callable[[str], T], failed_to: str, done: str) -> dict[str, T]:
    """Calls `call` with each shard's name. It needs no schema there, unlike the methods of `Shards`."""
    calls = Calls(shards.stores, call)
    return shards._run(calls.results(shards._set.reply_timeout, failed_to, done))
