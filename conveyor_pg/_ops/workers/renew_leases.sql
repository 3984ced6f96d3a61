-- Registers or renews every worker of one store. It touches no job.
with given as (
  select * from jsonb_to_recordset(%(leases)s::jsonb) worker (
    id text, queues jsonb, host text, pid integer, concurrency integer, paused_locally boolean, lease float8,
    is_lifo boolean),
  rows from (jsonb_to_recordset(queues) as (queue_name text, job_names text[], job_options jsonb, batches jsonb))
    with ordinality queue
), others as (
  insert into conveyor.other_queues (worker_id, place, queue_name, job_names, job_options, batches)
  select id, ordinality, queue_name, job_names, job_options, batches from given where ordinality > 1
  on conflict do nothing)
insert into conveyor.worker_leases
  (id, host, pid, concurrency, paused_locally, lease, revision, is_lifo, queue_name, job_names, job_options, batches)
select id, host, pid, concurrency, paused_locally, make_interval(secs => lease), %(revision)s,
       is_lifo, queue_name, job_names, job_options, batches
from given where ordinality = 1
on conflict (id) do update set seen_at = statement_timestamp(), paused_locally = excluded.paused_locally
