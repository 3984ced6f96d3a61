select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at, nullif(group_name, '__all__')
from conveyor.add_pause(
  %(queue)s, %(name)s, %(group)s, %(reason)s,
  coalesce(%(until)s, statement_timestamp() + make_interval(secs => %(seconds)s)), %(hold)s, %(actor)s)
