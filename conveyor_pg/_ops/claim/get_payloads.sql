-- What did not travel in a claim's reply, for as many jobs as fit in a page, smallest first. Parents
-- share a second page equally, for their first children. Its columns are those of get_children.sql,
-- after the claimed job's id and, in that job's own row, the ids of its children.
with own as materialized (
  select p.*, (select conveyor.child_ids(id) from conveyor.jobs
               where id = p.job_id and on_child_failure is not null) as child_ids
  from conveyor.read_payloads(
    array(select id from unnest(%(ids)s::bigint[]) given (id)
          order by (select pg_column_size(data) from conveyor.jobs where id = given.id), id),
    '{data,errors,progress}', %(page)s, true) p
), parts as (
  select job_id as owner, child_ids, job_id, data, result, errors, progress, logs, left_out from own
  union all
  select own.job_id, null, child.* from own, conveyor.read_payloads(
    child_ids, '{result,errors}', %(page)s / (select greatest(count(child_ids), 1)::integer from own), false) child
  where child_ids is not null)
select owner, child_ids, job_id, p.data, p.result, p.errors, p.progress, p.logs, left_out, {job_columns}
from parts p left join lateral (
  select f.*, j.group_name, j.ordered, j.expires_at, j.worker_id, j.cancel_requested
  from conveyor.jobs j, conveyor.job_fields(j, true) f where j.id = job_id and job_id <> owner offset 0) f on true
