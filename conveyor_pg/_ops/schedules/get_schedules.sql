select queue_name, key, job::text, cron, tz, every, start_at, end_at, max_runs, runs, next_run_at, last_job_id,
       overlap, set_name
from conveyor.schedules where %(queue)s in (queue_name, '__all__') order by queue_name, key
