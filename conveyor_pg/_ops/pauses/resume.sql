-- The last column spares most resumes a second statement, which would compete with the claims that they set off.
select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at, nullif(group_name, '__all__'),
       (select conveyor.has_any_pause())
from conveyor.lift_pauses(
  %(queue)s, %(name)s, %(group)s, %(reason)s, %(hold)s, %(force)s, %(actor)s, make_interval(secs => %(ramp)s))
