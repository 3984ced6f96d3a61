select conveyor.update_job(%(queue)s::text, %(id)s::bigint, %(changes)s::jsonb, %(dry_run)s::boolean)
