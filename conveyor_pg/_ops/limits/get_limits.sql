select queue_name, job_name, concurrency, rate from conveyor.limits
where %(queue)s in (queue_name, '__all__') order by 1, 2
