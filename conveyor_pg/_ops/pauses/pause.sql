select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at from conveyor.pause(
  %(queue)s, %(name)s, %(reason)s,
  coalesce(%(until)s, statement_timestamp() + make_interval(secs => %(seconds)s)), %(hold)s, %(actor)s)
