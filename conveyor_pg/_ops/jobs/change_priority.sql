update conveyor.jobs set priority = %(priority)s
where id = %(id)s and (queue_name = %(queue)s and state in ('waiting', 'delayed', 'waiting-children')) is true
returning id
