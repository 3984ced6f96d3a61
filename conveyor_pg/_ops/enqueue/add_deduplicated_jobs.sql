select is_duplicate, {job_columns}
from conveyor.add_deduplicated_jobs(%(queue)s, %(chunks)s) with ordinality, conveyor.job_fields(job) f,
     lateral (select (job).group_name, (job).ordered, (job).expires_at, (job).worker_id, (job).cancel_requested) j
order by ordinality
