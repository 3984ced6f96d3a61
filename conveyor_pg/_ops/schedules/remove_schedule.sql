delete from conveyor.schedules where (queue_name, key) = (%(queue)s, %(key)s) returning key
