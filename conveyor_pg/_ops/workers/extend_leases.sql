-- The standby's heartbeat, for workers whose own cannot run.
update conveyor.worker_leases set seen_at = statement_timestamp() where id = any (%(ids)s::text[])
