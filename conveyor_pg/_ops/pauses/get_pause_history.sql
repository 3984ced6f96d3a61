select queue_name, job_name, id, happened_at, action, hold, worker_id, reason, expires_at, actor,
       db_role, still_held, detail
from conveyor.pause_history
where id > %(after)s and happened_at >= coalesce(%(since)s::timestamptz, '-infinity')
  and conveyor.intersects(queue_name, job_name, %(queue)s, %(name)s)
order by id desc limit %(limit)s
