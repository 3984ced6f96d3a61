"""Changes to every job that a filter matches."""

from conveyor_pg.client.actions import Action, Reply, counted
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.store import Store


def retry_failed(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    dry_run: bool = False,
) -> Reply:
    count = Queue(queue_name, store=store).retry_jobs(job_name, dry_run=dry_run)
    if dry_run:
        return Reply(f"This retries {counted(count)}, each with all of its attempts.", count)
    return Reply(f"Retried {count:,}.", count)


ACTIONS: list[Action] = [retry_failed]
