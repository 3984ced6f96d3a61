select coalesce(cardinality(chosen) - 1, 0) from conveyor.jobs_to_restart(array[%(id)s::bigint], true)
