-- What operators see of a job's steps, and what they can do to them.

-- The waits that a job is suspended for. A job that is delayed for a retry has none. This and count_steps run as
-- their owner, so that any role can have a job explained. Neither reads a result.
create function conveyor.awaited_steps(job bigint) returns table (kind text, name text, due_at timestamptz)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  return query
    select w.kind::text, w.name::text, w.due_at from conveyor.jobs j, lateral (
      select s.kind, s.name, s.due_at, min(s.due_at) over () as first_due_at from conveyor.steps s
      where s.job_id = job and s.awaited_by = j.claim and s.finished_at is null) w
    where j.id = job and (j.has_steps and (j.state = 'waiting-children'
      or j.state = 'delayed' and j.run_at > statement_timestamp()
         and j.run_at = coalesce(first_due_at, '9000-01-01T00:00Z'))) is true;
end $$;

-- How many of a job's functions have stored a result, and which did so last.
create function conveyor.count_steps(job bigint, out finished bigint, out latest text)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  select count(*) over (), name into finished, latest from conveyor.steps
  where (job_id, kind) = (job, 'run') order by created_at desc limit 1;
end $$;

-- Whether a job's last attempt ran a step and went on to wait, which for a canary is as good as completing.
create function conveyor.has_worked_up_to_a_wait(job bigint) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  return exists (select from conveyor.awaited_steps(job)) and exists (
    select from conveyor.steps
    where (job_id, kind) = (job, 'run') and created_at >= (select started_at from conveyor.jobs where id = job));
end $$;

-- The first few waits of each kind, for explain_job.
create function conveyor.explain_waits(job bigint) returns table (obstacle text, sentence text) language sql stable as $$
  select kind, case
    when place > 5 then format('It has %s more such waits.', total - 5)
    when kind = 'sleep' then format('It is sleeping in the step %s for another %s.', to_json(name), remaining)
    when kind = 'children' then format('It is waiting for the children of the step %s.', to_json(name))
    else format('It is waiting for the signal %s, %s.', to_json(name),
                coalesce('which times out in ' || remaining, 'with no timeout')) end
  from (select kind, name, date_trunc('second', due_at - least(due_at, statement_timestamp())) as remaining,
               row_number() over (partition by kind order by due_at, name) as place, count(*) over (partition by kind) as total
        from conveyor.awaited_steps(job) where kind <> 'children' or (select state = 'delayed' from conveyor.jobs where id = job)) waits
  where place <= 6 order by kind, place
$$;

-- Makes a suspended job's sleeps end now, or its waits for signals time out, and wakes it. A null `step` means
-- all of that kind. A wait that has no timeout is left. Returns whether there was any.
create function conveyor.end_waits(job bigint, its_kind text, step text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  its_claim bigint;
begin
  select claim into its_claim from conveyor.jobs
  where id = job and (state in ('delayed', 'waiting', 'waiting-children')) is true for no key update;
  update conveyor.steps set due_at = least(due_at, statement_timestamp())
  where (job_id, kind) = (job, its_kind) and (name <> step) is not true
    and awaited_by = its_claim and finished_at is null and due_at is not null;
  if not found then
    return false;
  end if;
  update conveyor.jobs set state = case state when 'delayed' then 'waiting' else state end, run_at = statement_timestamp()
  where id = job;
  return true;
end $$;

-- A job that is suspended would only be suspended again, so its sleeps are ended. One that has none is left alone.
create function conveyor.promote_job(queue text, job bigint) returns boolean language plpgsql
set enable_seqscan = off set jit = off as $$
begin
  perform from conveyor.jobs where id = job and (queue_name = queue and state = 'delayed') is true for no key update;
  if not found then
    return false;
  elsif exists (select from conveyor.awaited_steps(job)) then
    return conveyor.end_waits(job, 'sleep', null);
  end if;
  update conveyor.jobs set state = 'waiting', run_at = statement_timestamp() where id = job;
  return true;
end $$;

-- The caller has locked these jobs, and none is running. Their signals go too: an approval of the old run's
-- work must not approve the new run's, and each name is then free to be sent again.
create function conveyor.forget_steps(ids bigint[]) returns void language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  perform conveyor.disown_step_children(ids);
  delete from conveyor.steps where job_id = any (ids);
end $$;

-- As restart_with_flows. The jobs, and the descendants that start again with them, lose their steps. Their parents do not.
-- It also returns the children that they have disowned, so that a later batch does not restart those.
create function conveyor.restart_afresh(ids bigint[], with_completed boolean default false) returns bigint[] language plpgsql as $$
declare
  changed constant bigint[] := conveyor.restart_with_flows(ids, with_completed);
  below constant bigint[] := conveyor.with_descendants(ids);
begin
  perform conveyor.forget_steps(conveyor.common_ids(changed, below));
  return changed || array(select unnest(below) except select unnest(conveyor.with_descendants(ids)));
end $$;

revoke execute on function conveyor.end_waits, conveyor.forget_steps from public;
