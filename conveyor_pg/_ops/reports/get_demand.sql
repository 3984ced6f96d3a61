select conveyor.demand(%(queue)s, %(most)s::integer)
