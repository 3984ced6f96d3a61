select conveyor.promote_job(%(queue)s::text, %(id)s::bigint)
