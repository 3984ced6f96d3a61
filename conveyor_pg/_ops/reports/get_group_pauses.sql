-- The latest of each kind, so that no kind hides another: people's, failed ordered jobs', and the rest.
select p.queue_name, job_name, hold, reason, paused_by, paused_at, expires_at,
       date_trunc('second', statement_timestamp() - paused_at),
       coalesce(crowd.jobs, conveyor.count_covered(p.queue_name, job_name, p.group_name, false)),
       conveyor.count_covered(p.queue_name, job_name, p.group_name, true),
       conveyor.failed_job_of(hold, paused_by), p.group_name, crowd.jobs is not null
from generate_series(1, 3) kind, lateral (
  select * from conveyor.paused_groups
  where (%(queue)s = '__all__' or queue_name in (%(queue)s, '__all__'))
    and (expires_at is null or expires_at > statement_timestamp())
    and case when conveyor.failed_job_of(hold, paused_by) is not null then 2
             when hold in ('breaker', 'handler') then 3 else 1 end = kind
  order by paused_at desc, group_name, queue_name, job_name, hold limit %(limit)s) p,
lateral (select sum(jobs)::bigint as jobs from unnest(%(crowds)s::conveyor.crowd[]) c
         where (c.group_name, c.name) = (p.group_name, job_name) and p.queue_name in (c.queue_name, '__all__')) crowd
order by kind, paused_at desc, p.group_name, p.queue_name, job_name, hold
