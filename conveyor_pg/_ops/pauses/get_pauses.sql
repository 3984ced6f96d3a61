-- The pauses that overlap a target. Either side may say '__all__'.
select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at from conveyor.active_pauses
where (queue_name = %(queue)s or '__all__' in (queue_name, %(queue)s))
  and (job_name = %(name)s or '__all__' in (job_name, %(name)s))
order by paused_at, queue_name, job_name, hold
