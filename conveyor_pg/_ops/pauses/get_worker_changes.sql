select queue_name, job_name, id, happened_at, action, hold, worker_id, reason, expires_at, actor,
       db_role, still_held, detail, group_name
from conveyor.history_after(%(after)s, least(%(until)s::bigint - %(after)s, 2147483647)::integer)
where id <= %(until)s and worker_id = any (%(workers)s::text[])
