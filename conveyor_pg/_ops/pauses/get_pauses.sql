-- The pauses that overlap a target. Either side may say '__all__'.
select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at from conveyor.active_pauses
where conveyor.intersects(queue_name, job_name, %(queue)s, %(name)s)
order by paused_at, queue_name, job_name, hold
