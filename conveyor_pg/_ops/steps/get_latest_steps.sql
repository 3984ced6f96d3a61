-- A few of a job's steps, the unfinished first and then the newest, each with the start of its result.
select total, name, kind, created_at, finished_at, due_at, has_timed_out, left(result::text, %(chars)s::integer)
from (select *, count(*) over () as total from conveyor.steps where job_id = %(id)s
      order by finished_at is not null, created_at desc limit %(limit)s) latest
order by created_at
