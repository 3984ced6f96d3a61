-- Durable steps. A row is one step of one job: a function's result, a sleep, a signal or a set of children.
--
-- Whoever commits a step or a signal holds the lock on its job's row. A rescue or an outcome needs that lock
-- too, so a step commits while its claim still owns the job or not at all, and a signal comes wholly before a
-- suspension or a timeout, or wholly after.

create table conveyor.steps (
  job_id        bigint,
  created_at    timestamptz not null default clock_timestamp(),
  finished_at   timestamptz,
  due_at        timestamptz,  -- when a sleep ends, or a wait for a signal times out
  awaited_by    bigint,       -- the latest claim that found it unfinished
  has_timed_out boolean not null default false,
  kind          text collate "C",  -- 'run', 'sleep', 'signal' or 'children'
  name          text collate "C",
  result        json,  -- not jsonb, which would reorder keys, so that a replay gets just what the first run did
  child_ids     bigint[],  -- See step_children.sql.
  primary key (job_id, kind, name)
) with (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off);
comment on table conveyor.steps is 'conveyor-pg: the steps and signals of jobs, until those jobs are deleted';

-- The class Request in _ops/steps explains these fields.
create type conveyor.step_request as (
  place integer, id bigint, claim bigint, kind text collate "C", name text collate "C", result json, seconds float8,
  writes boolean, loads boolean, pausable boolean
);

-- Takes the barriers that a claim of this job would, or returns false at once.
create function conveyor.try_barriers(queue text, its_group text) returns boolean language sql
  return pg_try_advisory_xact_lock_shared(conveyor.barrier_lock_key())
     and (its_group is null or pg_try_advisory_xact_lock_shared(conveyor.group_barrier_lock_key(queue)));

-- Whether a pause covers a running job, other than one that the job was let through as a canary.
create function conveyor.is_held_while_running(job bigint) returns boolean language plpgsql stable as $$
begin
  return exists (
    select from conveyor.jobs j where id = job and (
      exists (select from conveyor.worker_pauses where worker_id = j.worker_id offset 0)
      or exists (select from conveyor.pauses_holding(j.queue_name, j.name, j.group_name) p
                 where not exists (
                   select from conveyor.spent_canaries
                   where (pause_queue, pause_name, pause_hold, pause_group, job_id)
                       = (p.queue_name, p.job_name, p.hold, p.group_name, job) offset 0) offset 0)) is true);
end $$;

-- Carries out what many of a worker's handlers have asked for, and waits for no lock. It can be called again
-- after a lost reply. The reply names requests by their places:
--   lost   their claims are over, so nothing was written
--   busy   a lock was in the way, so they must be sent again
--   held   pausable, and covered by a pause
--   steps  what was loaded, and how each wait stands
create function conveyor.exchange_steps(worker text, given json) returns text language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_memoize = off set jit = off
set plan_cache_mode = force_generic_plan set lock_timeout = '2s' as $$
declare
  requests constant conveyor.step_request[] := array(
    select r from json_populate_recordset(null::conveyor.step_request, given) r);
  can_read_pauses boolean := true;
  owned conveyor.step_request[];
  unmarked bigint[];  -- the jobs that are getting their first step
  must_read boolean;  -- Some request needs more of an answer than that its result was stored.
  lost integer[] := '{}';
  busy integer[] := '{}';
  held integer[] := '{}';
  steps json := '[]';
begin
  begin
    lock table conveyor.paused_job_names, conveyor.paused_groups in access share mode nowait;
  exception when lock_not_available then
    can_read_pauses := false;
  end;
  select coalesce(array_agg(r), '{}'), array_agg(r.id) filter (where writes and is_marked is not true),
         bool_or(loads or pausable or kind <> 'run')
  into owned, unmarked, must_read
  from unnest(requests) r, lateral (
    select queue_name, group_name, has_steps and min_revision >= 2 as is_marked from conveyor.jobs
    where id = r.id and (state = 'active' and claim = r.claim and worker_id = worker) is true
    for no key update skip locked) job
  where case when pausable then can_read_pauses and conveyor.try_barriers(queue_name, group_name) else true end;

  if unmarked is not null then
    update conveyor.jobs set has_steps = true, min_revision = greatest(min_revision, 2), quiet_toggle = not quiet_toggle
    where id = any (unmarked);
  end if;
  insert into conveyor.steps as old (job_id, kind, name, result, finished_at, due_at, awaited_by, has_timed_out)
  select id, kind, name, result, case when kind = 'run' or seconds = 0 then statement_timestamp() end,
         statement_timestamp() + make_interval(secs => seconds),
         case when kind <> 'run' and seconds is distinct from 0 then claim end, (kind = 'signal' and seconds = 0) is true
  from unnest(owned) where kind <> 'children'
  on conflict (job_id, kind, name) do update
  set finished_at = case when old.due_at <= statement_timestamp() then statement_timestamp() end,
      has_timed_out = (old.kind = 'signal' and old.due_at <= statement_timestamp()) is true,
      awaited_by = case when (old.due_at <= statement_timestamp()) is not true then excluded.awaited_by end
  where old.finished_at is null;

  if must_read then
    perform conveyor.take_children_step(id, claim, name, result #>> '{}') from unnest(owned) where kind = 'children';
    select coalesce(json_agg(json_build_array(place, s.kind, s.name, s.result, finished_at is not null, has_timed_out, child_ids)), '[]'),
           array(select place from unnest(owned) where case when pausable then conveyor.is_held_while_running(id) end)
    into steps, held
    from unnest(owned) r, lateral (
      select * from conveyor.steps where loads and job_id = r.id
      union all
      select * from conveyor.steps where r.kind <> 'run' and (job_id, kind, name) = (r.id, r.kind, r.name) offset 0) s;
  end if;
  if cardinality(owned) < cardinality(requests) then
    select coalesce(array_agg(place) filter (where is_ours is not true), '{}'), coalesce(array_agg(place) filter (where is_ours), '{}')
    into lost, busy
    from unnest(requests) r left join lateral (
      select state = 'active' and claim = r.claim and worker_id = worker from conveyor.jobs where id = r.id offset 0) job (is_ours) on true
    where place not in (select place from unnest(owned));
  end if;
  return json_build_object('lost', lost, 'busy', busy, 'held', held, 'steps', steps);
end $$;

-- A procedure, for the same reasons as fetch_next_jobs.
create procedure conveyor.commit_steps(worker text, given json, inout reply text default null) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  reply := conveyor.exchange_steps(worker, given);
  commit;
end $$;

-- Stores a step as its handler's transaction commits. An error aborts that transaction.
create function conveyor.confirm_step(job bigint, its_claim bigint, step text, value json) returns void language plpgsql as $$
declare
  is_marked boolean;
begin
  select has_steps and min_revision >= 2 into is_marked from conveyor.jobs
  where id = job and (state = 'active' and claim = its_claim) is true for no key update;
  if not found then
    raise object_not_in_prerequisite_state using message = format('this attempt no longer owns job %s', job);
  elsif is_marked is not true then
    update conveyor.jobs set has_steps = true, min_revision = greatest(min_revision, 2) where id = job;
  end if;
  insert into conveyor.steps (job_id, kind, name, result, finished_at) values (job, 'run', step, value, statement_timestamp());
end $$;

-- Records a step in a handler's own transaction, which was `began_in` before the step's function was called.
-- Until that commits, the step has a key of its claim's own and the job's row is not locked, so a worker
-- that freezes in between holds up no rescue, signal or later attempt.
create function conveyor.save_step(job bigint, its_claim bigint, step text, value json, began_in text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  if pg_current_xact_id()::text <> began_in then
    raise invalid_transaction_termination using message = 'the step''s transaction has ended';
  elsif current_setting('session_replication_role') = 'replica'  -- No trigger would fire.
        or not exists (select from conveyor.jobs where id = job and (state = 'active' and claim = its_claim) is true) then
    perform conveyor.confirm_step(job, its_claim, step, value);
  else
    insert into conveyor.steps (job_id, kind, name, result, awaited_by) values (job, 'uncommitted ' || its_claim, step, value, its_claim);
  end if;
end $$;

create function conveyor.on_step_committing() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  delete from conveyor.steps where ctid = new.ctid;
  perform conveyor.confirm_step(new.job_id, new.awaited_by, new.name, new.result);
  return null;
end $$;

create constraint trigger committing after insert on conveyor.steps deferrable initially deferred for each row
  when (new.kind ^@ 'uncommitted') execute function conveyor.on_step_committing();

-- When a job that is suspending must run again. The caller has locked its row, and this function is volatile, so
-- it sees every signal that will not find the job suspended. A child that it misses leaves a check.
create function conveyor.wake_time(job bigint, its_claim bigint) returns timestamptz language plpgsql as $$
begin
  return greatest(statement_timestamp(), (
    select min(case when finished_at is not null or kind = 'children' and conveyor.have_finished(job, child_ids) then '-infinity'
                    else coalesce(due_at, '9000-01-01T00:00Z') end)
    from conveyor.steps where job_id = job and awaited_by = its_claim));
end $$;

revoke execute on function conveyor.exchange_steps, conveyor.save_step, conveyor.on_step_committing from public;

-- A job that is deleted takes its steps with it: see job_triggers.sql. So does a whole table, whose ids may be used again.
create function conveyor.on_jobs_truncated() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  delete from conveyor.steps;
  return null;
end $$;

create trigger truncated after truncate on conveyor.jobs execute function conveyor.on_jobs_truncated();
