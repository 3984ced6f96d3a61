select queue_name, job_name, failures, within, cooldown, ramp, state, trips, retry_at
from conveyor.breaker_status where %(queue)s in (queue_name, '__all__') order by 1, 2
