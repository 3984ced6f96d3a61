select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at, age, held, running
from conveyor.pause_status
where conveyor.intersects(queue_name, job_name, %(queue)s, '__all__')
order by paused_at, queue_name, job_name, hold
