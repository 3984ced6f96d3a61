select * from conveyor.children_by_state(%(parents)s::bigint[], %(states)s::text[], %(shown)s::integer, %(most)s::integer)
