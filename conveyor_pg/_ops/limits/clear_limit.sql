delete from conveyor.limits using conveyor.act_as(%(actor)s, %(reason)s)
where (queue_name, job_name) = (%(queue)s, %(name)s) returning job_name
