select queue_name, job_name, concurrency, rate
from conveyor.set_limit(%(queue)s, %(name)s, %(concurrency)s::integer, %(rate)s, %(actor)s)
