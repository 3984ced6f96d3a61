select conveyor.is_held(%(queue)s, %(name)s) or conveyor.failed_job_of(%(queue)s, %(name)s, %(group)s)
