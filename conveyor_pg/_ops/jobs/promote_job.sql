update conveyor.jobs set state = 'waiting', run_at = statement_timestamp()
where id = %(id)s and (queue_name = %(queue)s and state = 'delayed') is true returning id
