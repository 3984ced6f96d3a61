-- Recording how attempts ended. A write counts only while its claim still owns the job.
--
-- Nothing here waits for a row: one that a console has locked is left for the next call. The
-- `(...) is true` around a condition hides it from the planner, which must then use the primary key.

-- Doubles with each attempt, with 20% jitter, and stays between `first` and `longest`.
create function conveyor.retry_delay(attempt integer, first interval, longest interval) returns interval
language plpgsql as $$
declare
  base constant float8 := date_part('epoch', coalesce(first, '1 second'));
  cap constant float8 := coalesce(date_part('epoch', longest), greatest(base, 3600));
begin
  return make_interval(secs =>
    least(cap, greatest(base, base * 2 ^ least(greatest(attempt, 1) - 1, 60) * (0.8 + 0.4 * random()))));
end $$;

-- Records a retry, a final failure, or a job given back with its attempt unspent. Completions are in start.sql.
-- If someone has asked to cancel the job, any of those cancels it. Returns whether every one was recorded.
--
-- An error with the key `steps` is the ChildFailed of those steps, which spends no attempt.
create function conveyor.return_jobs(worker text, outcomes jsonb) returns boolean
language plpgsql as $$
declare
  recorded integer;
begin
  update conveyor.jobs j
  set state = case when j.cancel_requested then 'cancelled' else o.state end,
      attempt = j.attempt - (o.error is null and o.state <> 'cancelled' or (o.error ? 'steps') is true)::integer,
      run_at = case when o.is_suspended then conveyor.wake_time(j.id, j.claim) when o.state = 'delayed'
        then statement_timestamp() + coalesce(make_interval(secs => o.delay),
                                              conveyor.retry_delay(j.attempt, j.backoff, j.max_backoff))
        else j.run_at end,
      finished_at = case when j.cancel_requested or o.state in ('failed', 'cancelled')
                         then statement_timestamp() end,
      failure_cause = case when o.state = 'failed' and j.cancel_requested is not true
                           then case when o.error ? 'steps' then 'child' else 'error' end end,
      errors = conveyor.with_error(j.errors, case when o.error is not null
                                             then o.error || conveyor.attempt_record(j.started_at, worker, j.logs) end)
  from jsonb_to_recordset(outcomes) o (id bigint, claim bigint, state text, delay float8, error jsonb, is_suspended boolean),
  lateral (select ctid from conveyor.jobs
           where id = o.id and (state = 'active' and claim = o.claim and worker_id = worker) is true
           for no key update skip locked) owned
  where j.ctid = owned.ctid;
  get diagnostics recorded = row_count;
  return recorded = jsonb_array_length(outcomes);
end $$;

-- Which outcomes are not on record, as [id, claim, still_owned]. One that is still owned was
-- locked and can be sent again; the rest came too late. An outcome that was recorded by an earlier
-- call, whose reply was lost, is on record.
create function conveyor.unrecorded_outcomes(worker text, ids bigint[], claims bigint[], outcomes jsonb)
returns json language plpgsql as $$
begin
  -- That earlier commit may not have reached a synchronous replica. A row lock is a write, so it
  -- makes this commit wait for the replica before the worker forgets the outcome.
  perform from conveyor.jobs
  where id = any (ids || array(select (jsonb_array_elements(outcomes) -> 'id')::bigint))
  for key share skip locked;
  return (
    select json_agg(json_build_array(o.id, o.claim, coalesce(j.state = 'active', false)))
    from (select id, claim, 'completed' as state from unnest(ids, claims) c (id, claim)
          union all
          select * from jsonb_to_recordset(outcomes) r (id bigint, claim bigint, state text)) o
    left join lateral (select state, cancel_requested, superseded_by, failure_cause from conveyor.jobs
                       where id = o.id and (claim = o.claim and worker_id = worker) is true) j on true
    where (j.state = o.state or j.state in ('waiting', 'waiting-children') and o.state in ('waiting', 'delayed')
           or j.state = 'cancelled' and (j.cancel_requested or j.superseded_by is not null or j.failure_cause = 'expiry')) is not true);
end $$;
