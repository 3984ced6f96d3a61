select queue_name, job_name, id, happened_at, action, hold, worker_id, reason, expires_at, actor,
       db_role, still_held, detail, group_name
from conveyor.history_after(%(after)s, %(limit)s)
