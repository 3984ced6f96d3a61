select conveyor.end_waits(id, %(kind)s::text, %(name)s::text) from conveyor.jobs
where id = %(id)s and (queue_name = %(queue)s) is true
