select conveyor.cancel_jobs(%(ids)s::bigint[])
