-- Registers or renews every worker of one store. It touches no job.
insert into conveyor.worker_leases
  (id, queue_name, job_names, host, pid, concurrency, paused_locally, lease, revision, job_options)
select id, queue_name, job_names, host, pid, concurrency, paused_locally, make_interval(secs => lease), %(revision)s,
       job_options
from jsonb_to_recordset(%(leases)s::jsonb) worker (id text, queue_name text, job_names text[], host text,
  pid integer, concurrency integer, paused_locally boolean, lease float8, job_options jsonb)
on conflict (id) do update set seen_at = statement_timestamp(), paused_locally = excluded.paused_locally
