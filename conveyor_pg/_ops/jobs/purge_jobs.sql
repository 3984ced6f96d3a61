select conveyor.purge_jobs(%(ids)s::bigint[])
