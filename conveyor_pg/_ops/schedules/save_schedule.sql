select queue_name, key, job::text, cron, tz, every, start_at, end_at, max_runs, runs, next_run_at, last_job_id,
       overlap, set_name
from conveyor.save_schedule(%(queue)s, %(schedule)s::jsonb, null, %(may_replace)s, %(has_key)s)
