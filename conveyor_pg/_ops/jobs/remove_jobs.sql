select conveyor.remove_jobs(%(ids)s::bigint[], %(states)s::text[], %(if_finished)s)
