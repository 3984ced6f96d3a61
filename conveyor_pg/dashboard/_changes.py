"""The API's POST requests, which the pages' buttons use too. Keyword arguments are the body."""

from conveyor_pg.client.actions import Action, bulk, editing, jobs, limits, pauses

CHANGES: list[Action] = [
    *pauses.ACTIONS,
    *limits.ACTIONS,
    *jobs.ACTIONS,
    *editing.ACTIONS,
    *bulk.ACTIONS,
]
