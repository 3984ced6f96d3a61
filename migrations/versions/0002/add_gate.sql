-- A call that is waiting for a lock while the routines are replaced would go on in the old body of
-- one routine and call the new version of the next. So until then, a worker's cycle passes through
-- this gate, where it waits for the jobs table before it has entered any of them.
alter procedure conveyor.fetch_next_jobs rename to fetch_next_jobs_behind_gate;

create procedure conveyor.fetch_next_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb,
  inout reply text default null
) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  lock table conveyor.jobs in access share mode;
  if to_regproc(format('%I.fetch_next_jobs_behind_gate', 'conveyor')) is null then
    call conveyor.fetch_next_jobs(worker, queue, slots, last_priority, last_id,
                                  completed_ids, completed_claims, results, returned, reply);
  else
    call conveyor.fetch_next_jobs_behind_gate(worker, queue, slots, last_priority, last_id,
                                              completed_ids, completed_claims, results, returned, reply);
  end if;
end $$;

-- An add that waits for that lock goes on in this body too. So it must name the columns that it
-- takes from jobs_in, which is about to gain more.
create or replace function conveyor.insert_jobs(queue text, groups jsonb) returns bigint[] language plpgsql as $$
declare
  ids bigint[];
begin
  with added as (
    insert into conveyor.jobs (data, queue_name, name, state, priority, created_at, run_at, max_attempts,
      max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta)
    select data, queue_name, name, state, priority, created_at, run_at, max_attempts,
      max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta
    from conveyor.jobs_in(queue, groups)
    returning id)
  select array_agg(id) into ids from added;
  return ids;
end $$;
