select conveyor.count_finished_jobs(%(queue)s, make_interval(secs => %(margin)s))
