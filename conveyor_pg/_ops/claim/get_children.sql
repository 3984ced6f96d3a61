-- As many of these children as fit in a page, with the fields wanted. A deleted one has only its id.
select job_id, p.data, p.result, p.errors, p.progress, p.logs, left_out, {job_columns}
from conveyor.read_payloads(%(ids)s::bigint[], %(wanted)s::text[], %(page)s, true) p left join lateral (
  select f.*, j.group_name, j.ordered, j.expires_at, j.worker_id, j.cancel_requested
  from conveyor.jobs j, conveyor.job_fields(j, true) f where j.id = job_id offset 0) f on true
