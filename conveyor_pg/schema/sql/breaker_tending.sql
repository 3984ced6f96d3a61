-- Counting failures, and tripping, testing and closing breakers, of names and of groups alike.
--
-- Workers look only at the breakers whose retry_at has come, or that have a check: a note left by
-- whatever may have changed their next step. So the others cost nothing, however many there are.
--
-- A call that writes a pause must never claim: two that did would deadlock on the barrier.

create function conveyor.has_failed_enough(queue text, name text, wanted_group text, failures integer, within interval)
returns boolean language plpgsql stable as $$
begin
  return exists (
    select from conveyor.breaker_failures
    where (queue_name, job_name, group_name) = (queue, name, wanted_group) and failed_at > statement_timestamp() - within
    offset failures - 1);
end $$;

-- Called with a worker's outcomes. For the breakers that count them, it also forgets failures that have
-- left the window. An error that is the job's own fault says nothing of the name, and is not counted.
-- Nor does a breaker for each group count a job that has none, as no pause could hold those alone.
-- Returns whether a whole name has now failed enough to trip.
create function conveyor.count_failures(queue text, worker text, outcomes jsonb) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  names text[];
  groups text[];
  is_tripping boolean;
begin
  perform conveyor.check_breaker(queue, job_name, group_name) from conveyor.breakers
  where canary_id = any (array(select id from jsonb_to_recordset(outcomes) o (id bigint)));
  with counted as (
    insert into conveyor.breaker_failures (queue_name, job_name, job_id, error, group_name)
    select queue, j.name, o.id, concat(o.error ->> 'type'), counted_for
    from jsonb_to_recordset(outcomes) o (id bigint, claim bigint, error jsonb, is_own_fault boolean),
    lateral (select name, group_name from conveyor.jobs  -- recorded by this very call, so counted once
             where id = o.id and (claim = o.claim and worker_id = worker and state <> 'cancelled'
                                  and (errors -> -1 ->> 'at')::timestamptz = statement_timestamp()) is true offset 0) j,
    lateral (select coalesce((select group_name from conveyor.breakers where canary_id = o.id limit 1),
                             case when per_group then j.group_name else '__all__' end)
             from conveyor.breakers where (queue_name, job_name, group_name) = (queue, j.name, '__all__')
             offset 0) guarded (counted_for)
    where o.error is not null and o.is_own_fault is not true and counted_for is not null
    returning job_name, group_name)
  select array_agg(job_name), array_agg(group_name) into names, groups from (select distinct * from counted) targets;
  if names is null then
    return false;
  end if;

  with counting as materialized (
    select name, its_group, within, conveyor.has_failed_enough(queue, name, its_group, failures, within) as is_enough
    from unnest(names, groups) target (name, its_group), lateral (
      select failures, within from conveyor.breakers
      where (queue_name, job_name, group_name) = (queue, name, '__all__') offset 0) settings
    where (select canary_id from conveyor.breakers where (queue_name, job_name, group_name) = (queue, name, its_group)) is null
  ), forgotten as (
    delete from conveyor.breaker_failures where ctid = any (array(
      select old.ctid from counting, lateral (
        select ctid from conveyor.breaker_failures
        where (queue_name, job_name, group_name) = (queue, name, its_group) and failed_at < statement_timestamp() - within
        for update skip locked) old))
  ), checked as (
    -- Failures that other workers are committing may complete the count, so there is a check even if
    -- these do not. Such checks fall due together, ten times a second. Those of groups, which may be
    -- thousands, fall due once a second, so that the groups that must trip come first.
    insert into conveyor.breaker_checks (queue_name, job_name, group_name, due_at)
    select queue, name, its_group,
           case when is_enough then statement_timestamp() else date_bin(beat, statement_timestamp(), 'epoch') + beat end
    from counting, cast(case its_group when '__all__' then '100 ms' else '1 s' end as interval) beat)
  select bool_or(is_enough and its_group = '__all__') into is_tripping from counting;
  return is_tripping is true;
end $$;

-- What each breaker of a queue should do next, if anything. It is inlined, so a caller pays only for
-- the rows that it asks for.
create function conveyor.breaker_steps(queue text)
returns table (job_name text, step text, retry_at timestamptz, group_name text, paused_at timestamptz)
language sql stable as $$
  select b.job_name, case
    when b.state = 'closed' then case when b.per_group = (b.group_name <> '__all__')
      and conveyor.has_failed_enough(queue, b.job_name, b.group_name, b.failures, b.within) then 'trip' end
    when b.state = 'open' then case when (b.retry_at > statement_timestamp()) is not true then 'test' end
    when canary.state = 'completed' then 'close'
    when b.canary_id = any (array(select job_id from conveyor.breaker_failures f
                                  where (f.queue_name, f.job_name, f.group_name) = (queue, b.job_name, b.group_name))) then 'trip'
    when canary.state = 'active' then null
    when canary.state in ('delayed', 'waiting-children') and conveyor.has_worked_up_to_a_wait(b.canary_id) then 'close'
    when canary.state = 'waiting' and (select true from conveyor.canaries where job_id = b.canary_id) then null
    else 'wait' end, b.retry_at, b.group_name, b.paused_at
  from conveyor.breaker_states b
  left join lateral (select state from conveyor.jobs where id = b.canary_id offset 0) canary on true
  where b.queue_name = queue
$$;

-- When a breaker of this queue next needs a look.
create function conveyor.next_breaker_look(queue text) returns timestamptz language plpgsql as $$
begin
  return least(
    (select due_at from conveyor.breaker_checks where queue_name = queue order by due_at limit 1),
    (select retry_at from conveyor.breakers where queue_name = queue and retry_at is not null order by retry_at limit 1));
end $$;

-- False only if a group has no unfinished job of this name. It gives up after 100 jobs of other names.
create function conveyor.may_have_jobs(queue text, wanted_name text, wanted_group text) returns boolean
language plpgsql stable as $$
begin
  return exists (
    select from unnest('{waiting,delayed,active,ordered,waiting-children}'::text[]) unfinished
    where (select bool_or(name = wanted_name) or count(*) = 100 from (
      select name from conveyor.grouped_jobs
      where (queue_name, stage, group_name, lane)
          = (queue, unfinished, wanted_group, case unfinished when 'waiting' then wanted_name else '' end)
      order by rank, id limit 100) first));
end $$;

-- Deletes a closed group's row, or else returns when it can.
create function conveyor.forget_group(b conveyor.breakers) returns timestamptz language plpgsql as $$
declare
  needed_until constant timestamptz := b.within + greatest(b.closed_at + b.ramp, (
    select failed_at from conveyor.breaker_failures
    where (queue_name, job_name, group_name) = (b.queue_name, b.job_name, b.group_name) order by failed_at desc limit 1));
begin
  if needed_until > statement_timestamp() then
    return needed_until;
  end if;
  delete from conveyor.breaker_failures
  where (queue_name, job_name, group_name) = (b.queue_name, b.job_name, b.group_name)
    and failed_at <= statement_timestamp() - b.within;
  delete from conveyor.breakers where (queue_name, job_name, group_name) = (b.queue_name, b.job_name, b.group_name);
  return null;
end $$;

-- Takes one breaker's next step, and returns whether it had one. The caller has locked its row.
create function conveyor.tend_breaker(b conveyor.breakers) returns boolean language plpgsql as $$
declare
  queue constant text := b.queue_name;
  is_group constant boolean := b.group_name <> '__all__';
  next_step text;
  opened_at timestamptz;
  next_look timestamptz;
begin
  select step, paused_at into next_step, opened_at from conveyor.breaker_steps(queue)
  where (job_name, group_name) = (b.job_name, b.group_name);
  -- Nothing announces that a job has come for it to try, or that its canary was cancelled or rescued.
  -- It looks for those less often as the outage goes on, and less often still if it is one of many groups.
  next_look := clock_timestamp() + least(b.cooldown * case when is_group then 16 else 1 end,
                                         greatest(least('1 s', b.cooldown), (clock_timestamp() - opened_at) / 10));
  if next_step is null then
    if (b.retry_at <= statement_timestamp()) is not true then
      return false;
    elsif opened_at is not null then
      b.retry_at := next_look;
    else
      b.retry_at := case when is_group then conveyor.forget_group(b) end;
      b.canary_id := null;  -- A TRUNCATE of the pauses leaves these set.
      b.cooldowns := null;
    end if;
  elsif not conveyor.try_lock_pause(queue, b.job_name, 'breaker', b.group_name)
      or next_step = 'test' and not pg_try_advisory_xact_lock(conveyor.canary_lock_key(queue)) then
    b.retry_at := clock_timestamp() + '100 ms';
  elsif next_step = 'test' and is_group and not conveyor.may_have_jobs(queue, b.job_name, b.group_name) then
    perform conveyor.lift_pauses(queue, b.job_name, b.group_name, 'the group has no jobs left to try',
                                 'breaker', false, 'breaker', null);
    return true;
  elsif next_step = 'test' then
    perform conveyor.act_as('breaker', null);
    b.canary_id := (conveyor.issue_canaries(queue, b.job_name, 1,
      (queue, b.job_name, 'breaker', null, 'breaker', opened_at, null, b.group_name)::conveyor.paused_groups))[1];
    b.retry_at := next_look;
    -- An attempt that was running when the breaker opened may have failed since. That is not the canary's failure.
    delete from conveyor.breaker_failures where (queue_name, job_name, group_name) = (queue, b.job_name, b.group_name);
    -- A name's pause and a group's would hold each other's canaries for ever, so the one out of date gives way.
    if b.canary_id is null and b.per_group <> is_group then
      perform conveyor.lift_pauses(queue, b.job_name, b.group_name, 'per_group has changed, and there is no job to try',
                                   'breaker', false, 'breaker', null);
      return true;
    end if;
  elsif next_step = 'close' then
    perform conveyor.lift_pauses(queue, b.job_name, b.group_name, format('the canary, job %s, completed', b.canary_id),
                                 'breaker', false, 'breaker', nullif(b.ramp, '0'));
    return true;
  else
    b.cooldowns := 1;  -- The step 'wait': the canary was snoozed, cancelled or itself at fault, and proved nothing.
    if next_step = 'trip' then
      -- One that trips again before it has been fully back for a window is still the same outage.
      b.trips := case when b.canary_id is not null or b.closed_at + b.ramp + b.within > clock_timestamp()
                      then b.trips + 1 else 1 end;
      b.cooldowns := 2 ^ least(b.trips - 1, 4);
      -- Release 0.1 stored the message after the type.
      perform conveyor.add_pause(queue, b.job_name, b.group_name, left(split_part(error, ': ', 1), 1000), null, 'breaker', 'breaker')
      from (select error from conveyor.breaker_failures
            where (queue_name, job_name, group_name) = (queue, b.job_name, b.group_name)
            order by failed_at desc limit 1) latest;
    end if;
    b.retry_at := clock_timestamp() + b.cooldown * b.cooldowns;
    b.canary_id := null;
    delete from conveyor.breaker_failures where (queue_name, job_name, group_name) = (queue, b.job_name, b.group_name);
  end if;
  update conveyor.breakers
  set (trips, retry_at, canary_id, cooldowns) = (b.trips, b.retry_at, b.canary_id, b.cooldowns)
  where (queue_name, job_name, group_name) = (queue, b.job_name, b.group_name);
  return next_step is not null;
end $$;

-- Locks a breaker's row, which it first adds for a group that has none. Returns null if it would have to wait.
create function conveyor.try_lock_breaker(queue text, name text, wanted_group text) returns conveyor.breakers
language plpgsql as $$
declare
  b conveyor.breakers;
begin
  if wanted_group <> '__all__' then
    select * into b from conveyor.breakers
    where (queue_name, job_name, group_name) = (queue, name, '__all__') for key share skip locked;
    if not found then
      return null;
    elsif not exists (select from conveyor.breakers where (queue_name, job_name, group_name) = (queue, name, wanted_group)) then
      perform conveyor.add_group_breaker(b, wanted_group) where conveyor.try_lock_pause(queue, name, 'breaker', wanted_group);
    end if;
  end if;
  select * into b from conveyor.breakers
  where (queue_name, job_name, group_name) = (queue, name, wanted_group) for no key update skip locked;
  return b;
end $$;

-- Looks at some of the breakers that need it, and returns whether there were any. It takes few steps,
-- as claims wait while those commit, and each pause that it writes is a subtransaction.
create function conveyor.tend_breakers(queue text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s'
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
  batch constant integer := 16;
  target record;
  b conveyor.breakers;
  looks integer := 0;
  looks_before integer;
  steps integer := 0;
begin
  loop
    looks_before := looks;
    for target in
      with due as materialized (
        select job_name::text, group_name from conveyor.breakers where queue_name = queue and retry_at <= statement_timestamp()
        order by retry_at limit batch for no key update skip locked
      ), taken as (
        delete from conveyor.breaker_checks where ctid = any (array(
          select ctid from conveyor.breaker_checks where queue_name = queue and due_at <= statement_timestamp()
          order by due_at limit batch for update skip locked))
        returning job_name, group_name)
      select * from due union select * from taken
    loop
      b := conveyor.try_lock_breaker(queue, target.job_name, target.group_name);
      if b.queue_name is not null then
        steps := steps + conveyor.tend_breaker(b)::integer;
        looks := looks + 1;
      elsif exists (select from conveyor.breakers
                    where (queue_name, job_name, group_name) = (queue, target.job_name, '__all__')) then
        perform conveyor.check_breaker(queue, target.job_name, target.group_name);  -- It goes to the back of the line.
      else  -- These were counted while the breaker was being cleared.
        delete from conveyor.breaker_failures
        where (queue_name, job_name, group_name) = (queue, target.job_name, target.group_name);
      end if;
    end loop;
    exit when looks = looks_before or looks >= 200 or steps >= 32;
  end loop;
  return looks > 0;
end $$;

revoke execute on function conveyor.count_failures, conveyor.tend_breakers from public;
