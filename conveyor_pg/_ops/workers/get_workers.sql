select id, queue_name, job_names, host, pid, concurrency, running, paused, paused_locally, paused_by,
       started_at, seen_at, queue_names, job_names_by_queue,
       id in (select worker_id from conveyor.served_queues where batches <> '{}'),
       (select h.reason from conveyor.latest_history(w.queue_name, '__all__', 1000, 0) h
        where w.paused_by is not null and h.worker_id = w.id order by h.id desc limit 1)
from conveyor.workers w
where %(queue)s in (queue_name, '__all__')
   or id in (select worker_id from conveyor.other_queues where queue_name = %(queue)s)
order by queue_name, started_at
