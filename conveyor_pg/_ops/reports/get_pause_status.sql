select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at, age, held, running
from conveyor.pause_status
where queue_name = %(queue)s or '__all__' in (queue_name, %(queue)s)
order by paused_at, queue_name, job_name, hold
