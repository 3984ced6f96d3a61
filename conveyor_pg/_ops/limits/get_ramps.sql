select queue_name, job_name, duration, started_at, per_second
from conveyor.ramp_status where %(queue)s in (queue_name, '__all__') order by 1, 2
