select key, cron, tz, every, next_run_at, statement_timestamp()
from conveyor.due_schedules(%(queue)s, %(after_time)s, %(after_key)s, %(limit)s)
