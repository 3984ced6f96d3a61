select queue_name, key, job::text, cron, tz, every, start_at, end_at, max_runs, runs, next_run_at, last_job_id,
       overlap, set_name
from conveyor.schedules
where array[queue_name::text, set_name] = array[%(queue)s::text, %(name)s::text] and set_name is not null
order by key
