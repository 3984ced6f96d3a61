select conveyor.restart_with_flows(%(ids)s::bigint[], %(completed)s::boolean)
