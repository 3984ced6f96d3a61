-- The pauses that overlap a target. Either side may say '__all__'.
select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at from (
  select * from conveyor.pauses_covering(%(queue)s, %(name)s) where '__all__' not in (%(queue)s, %(name)s)
  union all
  select * from conveyor.active_pauses
  where '__all__' in (%(queue)s, %(name)s) and conveyor.intersects(queue_name, job_name, %(queue)s, %(name)s)) p
order by paused_at, queue_name, job_name, hold
