select conveyor.restart_jobs(%(ids)s::bigint[])
