select conveyor.restart_afresh(%(ids)s::bigint[])
