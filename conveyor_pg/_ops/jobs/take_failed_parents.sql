-- Each failure goes to one worker. A job that has been retried or removed since gives a row of nulls.
with taken as (
  delete from conveyor.failed_parents where ctid = any (array(
    select ctid from conveyor.failed_parents where queue_name = %(queue)s
    order by job_id limit %(batch)s for update skip locked))
  returning job_id)
select {job_columns} from taken left join lateral (
  select f.*, j.group_name, j.ordered, j.expires_at, j.worker_id, j.cancel_requested
  from conveyor.jobs j, conveyor.job_fields(j, %(brief)s) f
  where j.id = job_id and (j.state = 'failed' and j.failure_cause = 'child') is true offset 0) f on true
