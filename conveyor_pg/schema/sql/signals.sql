-- Signals. One is stored as the finished step of its name, so it is kept if it comes before the wait.

-- Returns 'sent', or why not: 'duplicate', 'timed-out', 'finished' or 'missing'. With `queue_name`, a job of
-- any other queue is missing.
create function conveyor.signal(job_id bigint, name text, data jsonb default 'null', queue_name text default null)
returns text language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  job constant bigint := job_id;
  step constant conveyor.label := name;
  value constant json := coalesce(data, 'null');
  most_signals constant integer := 1000;
  most_bytes constant integer := 1024 * 1024;
  its record;
  earlier conveyor.steps;
  is_awaited boolean;
begin
  if step is null then
    raise check_violation using message = 'a signal needs a name';
  elsif octet_length(value::text) > most_bytes then
    raise check_violation using message = 'a signal''s data is at most 1 MiB: store the rest elsewhere, and send its key';
  end if;
  select state, claim into its from conveyor.jobs j
  where id = job and (j.queue_name <> signal.queue_name) is not true for no key update;
  if not found then
    return 'missing';
  end if;
  select * into earlier from conveyor.steps s where (s.job_id, kind, s.name) = (job, 'signal', step);
  if earlier.finished_at is not null then
    -- A worker may have skipped the job for our lock, and a write wakes it.
    update conveyor.jobs set has_steps = true where id = job and its.state in ('waiting', 'delayed');
    return case when earlier.has_timed_out then 'timed-out' else 'duplicate' end;
  elsif its.state in ('completed', 'failed', 'cancelled') then
    return 'finished';
  elsif (select count(*) >= most_signals or sum(octet_length(result::text)) + octet_length(value::text) > 16 * most_bytes
         from conveyor.steps s where (s.job_id, kind) = (job, 'signal') and finished_at is not null and not has_timed_out) then
    raise check_violation using message = format('job %s can keep no more signals: the limits are 1,000 and 16 MiB', job);
  end if;
  insert into conveyor.steps (job_id, kind, name, result, finished_at) values (job, 'signal', step, value, statement_timestamp())
  on conflict on constraint steps_pkey do update set result = excluded.result, finished_at = excluded.finished_at;
  -- The row is written even if the job is not woken, for the same reason.
  is_awaited := its.state = 'delayed' and earlier.awaited_by = its.claim;
  update conveyor.jobs
  set has_steps = true, state = case when is_awaited then 'waiting' else state end,
      run_at = case when is_awaited then statement_timestamp() else run_at end
  where id = job;
  return 'sent';
end $$;
revoke execute on function conveyor.signal from public;
