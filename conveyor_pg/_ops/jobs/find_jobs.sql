-- The ids for a change in batches, in order, so that a parent comes before its children. A job that
-- arrives later is not touched. The first half has its own partial index.
select case when %(action)s = 'retry' then ids else conveyor.removable_jobs(ids, %(states)s::text[], %(action)s) end
from (
  select coalesce(array_agg(id order by id), '{}') from (
    select id from conveyor.jobs
    where state = 'waiting' and 'waiting' = any (%(states)s::text[])
      and queue_name = %(queue)s and (%(name)s = '__all__' or name = %(name)s)
    union all
    select id from conveyor.jobs
    where state <> 'waiting' and state = any (%(states)s::text[])
      and queue_name = %(queue)s and (%(name)s = '__all__' or name = %(name)s)
      and (%(age)s::float8 is null or finished_at <= statement_timestamp() - make_interval(secs => %(age)s))
      and (%(action)s <> 'retry' or superseded_by is null)) matching) found (ids)
