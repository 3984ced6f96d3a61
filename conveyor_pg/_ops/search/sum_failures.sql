select queue_name::text, name::text, error, count, first_at, last_at, example,
       (select coalesce(left(errors -> -1 ->> 'message', 500), '') from conveyor.jobs where id = example)
from (
  select queue_name, name, conveyor.error_type(j) collate "C" as error, count(*),
         min(finished_at) filter (where isfinite(finished_at)) as first_at,
         max(finished_at) filter (where isfinite(finished_at)) as last_at,
         (array_agg(id order by finished_at desc nulls last, id desc))[1] as example
  from conveyor.jobs j
  where id = any (%(ids)s::text::bigint[]) and conveyor.job_matches(j, %(filter)s::text::jsonb) is true
  group by 1, 2, 3) causes
