select id, queue_name, name, worker_id, started_at
from conveyor.running_jobs(%(queue)s, %(name)s, make_interval(secs => %(observed)s))
