with totals as materialized (select * from conveyor.sum_paused(%(crowds)s::conveyor.crowd[]))
select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at,
       date_trunc('second', statement_timestamp() - paused_at), coalesce(held, 0), coalesce(running, 0),
       null, coalesce(is_estimate, false)
from conveyor.active_pauses left join totals using (queue_name, job_name)
where conveyor.intersects(queue_name, job_name, %(queue)s, '__all__')
order by paused_at, queue_name, job_name, hold
