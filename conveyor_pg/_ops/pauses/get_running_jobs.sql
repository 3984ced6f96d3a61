select id, queue_name, name, worker_id, started_at, group_name
from conveyor.running_jobs_of(%(queue)s, %(name)s, %(group)s, make_interval(secs => %(observed)s))
