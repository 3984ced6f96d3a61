update conveyor.workers w set paused = %(paused)s
from conveyor.act_as(%(actor)s, %(reason)s) where id = %(id)s
returning id, queue_name, job_names, host, pid, concurrency, running, paused, paused_locally, paused_by,
          started_at, seen_at, queue_names, job_names_by_queue,
          exists (select from conveyor.served_queues s where s.worker_id = w.id and s.batches <> '{}'),
          case when %(paused)s then %(reason)s::text end
