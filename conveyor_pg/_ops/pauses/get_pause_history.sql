select queue_name, job_name, id, happened_at, action, hold, worker_id, reason, expires_at, actor,
       db_role, still_held, detail
from conveyor.latest_history(%(queue)s, %(name)s, %(limit)s)
