-- Replaces one listener's rows, and clears away any that a dead listener left.
with wanted as (
  select * from jsonb_to_recordset(%(watchers)s::jsonb) w (queue_name text, job_ids bigint[])
), dropped as (
  delete from conveyor.watchers where ctid = any (array(
    select ctid from conveyor.watchers
    where case listener when %(listener)s then queue_name not in (select queue_name from wanted)
                        else expires_at < statement_timestamp() end
    for update skip locked)))
insert into conveyor.watchers
select queue_name, %(listener)s, job_ids, statement_timestamp() + interval '10 seconds' from wanted
on conflict (queue_name, listener) do update set job_ids = excluded.job_ids, expires_at = excluded.expires_at
