select id, queue_name, job_names, host, pid, concurrency, running, paused, paused_locally, paused_by,
       started_at, seen_at, queue_names, job_names_by_queue
from conveyor.workers
where %(queue)s in (queue_name, '__all__')
   or id in (select worker_id from conveyor.other_queues where queue_name = %(queue)s)
order by queue_name, started_at
