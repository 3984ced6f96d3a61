"""The schema of release 0.2. Release 0.1 runs on it, and on the state after each of its steps."""

from conveyor_pg.schema.install import Install
from conveyor_pg.schema.steps import Backfill, CreateIndex, DropIndex, Transaction

revision = "0002"
down_revision = "0001"

KIND_OF_ENTRY = (
    "(case when group_name is null then 0 "
    "when actor ~ '^(job [0-9]+|breaker|order)$' then 2 else 1 end)"
)
RANK_IN_LINE = (
    "(case when finished_at is not null then greatest(finished_at, dedup_until) "
    "when state = 'waiting-children' then '9999-01-01T00:00Z' else 'infinity' end)"
)
SMALLER_INDEXES = [
    "worker_leases_by_queue on conveyor.worker_leases (queue_name)",
    "schedules_next on conveyor.schedules (queue_name, next_run_at, key) where next_run_at is not null",
    "breakers_due on conveyor.breakers (queue_name, retry_at) where retry_at is not null",
    "failures_by_breaker on conveyor.breaker_failures (queue_name, job_name, group_name, failed_at)",
    "breakers_by_canary on conveyor.breakers (canary_id) where canary_id is not null",
    "canaries_by_pause on conveyor.canaries (pause_queue, pause_name, pause_hold, pause_group)",
    "canaries_by_group on conveyor.canaries (queue_name, group_name)",
    "schedules_by_set on conveyor.schedules ((array[queue_name::text, set_name])) where set_name is not null",
    "ramps_by_name on conveyor.ramps ((array[queue_name, job_name]))",
    "pauses_by_expiry on conveyor.paused_job_names (expires_at) where expires_at is not null",
    f"history_by_kind on conveyor.pause_history ({KIND_OF_ENTRY}, id)",
    f"history_by_queue on conveyor.pause_history ({KIND_OF_ENTRY}, queue_name, id)",
    f"history_by_name on conveyor.pause_history ({KIND_OF_ENTRY}, job_name, id)",
    f"history_by_target on conveyor.pause_history ({KIND_OF_ENTRY}, (array[queue_name, job_name]), id)",
    "history_by_group on conveyor.pause_history (group_name, id) where group_name is not null",
    "history_automatic on conveyor.pause_history (id) where hold = 'handler' and actor ~ '^job [0-9]+$' "
    "or actor = 'breaker' and (hold = 'breaker' or action in ('canary', 'ramp')) "
    "or actor = 'order' and group_name is not null",
]


def upgrade(install: Install) -> None:
    install.upgrade(
        down_revision,
        Transaction("preparing the workers", "0002/add_gate.sql"),
        Transaction("adding columns and tables", "0002/additions.sql"),
        # New indexes come before the routines that need them.
        CreateIndex(
            "create index jobs_due_by_name on conveyor.jobs (queue_name, name, run_at) "
            "where state = 'delayed'"
        ),
        CreateIndex(
            "create index jobs_ungrouped on conveyor.jobs (queue_name, priority, id) "
            "with (deduplicate_items = off) where state = 'waiting' and group_name is null"
        ),
        CreateIndex(
            "create index jobs_by_name on conveyor.jobs "
            "(queue_name, name, num_nonnulls(group_name), priority, id) "
            "with (deduplicate_items = off) where state = 'waiting'"
        ),
        CreateIndex(
            "create index jobs_by_group on conveyor.jobs (queue_name, "
            "(case when ordered and state not in ('completed', 'failed', 'cancelled') "
            "then 'ordered' else state end), group_name, "
            "(case when state = 'waiting' and not ordered then name else '' end), "
            "(case when not ordered then priority when state = 'active' then 0 else 1 end), (+id)) "
            "where group_name is not null"
        ),
        *(CreateIndex(f"create index {definition}") for definition in SMALLER_INDEXES),
        CreateIndex(
            'create index jobs_by_key on conveyor.jobs (queue_name, dedup_key collate "C", '
            f"coalesce(group_name, ''), name, {RANK_IN_LINE} desc, id) where dedup_key is not null"
        ),
        CreateIndex(
            "create index jobs_by_key_across_groups on conveyor.jobs "
            f'(queue_name, dedup_key collate "C", {RANK_IN_LINE} desc, id) '
            "where dedup_key is not null and group_name is not null"
        ),
        Transaction(
            "replacing the routines",
            "0002/bypass_gate.sql",
            "0002/save_grants.sql",
            "0002/generated/upgrade_drop.sql",
            "0002/tables.sql",
            "0002/generated/upgrade_create.sql",
            "0002/restore_grants.sql",
            "0002/revoke_unwanted_grants.sql",
        ),
        # Backfills and DropIndex come last: the old routines write old rows and use old indexes.
        Backfill(
            "jobs",
            "failure_cause = 'child'",
            where="state = 'failed' and on_child_failure is not null and claim = 0",
        ),
        DropIndex("jobs_waiting", table="jobs"),
        DropIndex("jobs_waiting_by_name", table="jobs"),
        DropIndex("breaker_failures_recent", table="breaker_failures"),
        DropIndex("schedules_due", table="schedules"),
        Transaction("cleaning up", "0002/drop_gate.sql"),
    )


def downgrade(install: Install) -> None:
    install.downgrade(
        revision,
        Transaction(
            "downgrading",
            *([] if install.force else ["0002/refuse_to_lose_data.sql"]),
            "0002/save_grants.sql",
            "0002/generated/downgrade_drop.sql",
            "0002/downgrade.sql",
            "0002/generated/downgrade_create.sql",
            "0002/restore_grants.sql",
        ),
    )
