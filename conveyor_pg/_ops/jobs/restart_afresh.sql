select conveyor.restart_afresh(%(ids)s::bigint[], %(completed)s::boolean)
