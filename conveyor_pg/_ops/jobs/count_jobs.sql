-- Two halves, because each has its own partial index.
select 'waiting', count(*) from conveyor.jobs where queue_name = %(queue)s and state = 'waiting'
union all
select state, count(*) from conveyor.jobs
where queue_name = %(queue)s
  and state in ('delayed', 'waiting-children', 'active', 'completed', 'failed', 'cancelled')
group by state
