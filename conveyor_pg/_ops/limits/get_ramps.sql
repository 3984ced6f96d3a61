select queue_name, job_name, duration, started_at, per_second, nullif(group_name, '__all__')
from conveyor.list_ramps(%(queue)s) order by 1, 6 nulls first, 2
