select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at from conveyor.resume(
  %(queue)s, %(name)s, %(reason)s, %(hold)s, %(force)s, %(actor)s, make_interval(secs => %(ramp)s))
