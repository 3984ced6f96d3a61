select id, queue_name, job_names, host, pid, concurrency, running, paused, paused_locally, paused_by,
       started_at, seen_at
from conveyor.workers where %(queue)s in (queue_name, '__all__') order by queue_name, started_at
