select conveyor.remove_with_flows(%(ids)s::bigint[], %(states)s::text[], 'remove')
