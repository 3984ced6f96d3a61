-- Making, lifting and expiring pauses, of names, queues and groups alike. Where a routine takes or
-- returns the group '__all__', the pause is one of paused_job_names.

-- Locks a pause for writing, or returns false at once. A worker must not wait behind a console.
create function conveyor.try_lock_pause(queue text, name text, wanted_hold text, wanted_group text default '__all__')
returns boolean language plpgsql as $$
begin
  if not pg_try_advisory_xact_lock(conveyor.pause_lock_key(queue, name, wanted_hold, wanted_group)) then
    return false;
  elsif wanted_group = '__all__' then
    perform from conveyor.paused_job_names where (queue_name, job_name, hold) = (queue, name, wanted_hold)
    for update skip locked;
    return found or not exists (
      select from conveyor.paused_job_names where (queue_name, job_name, hold) = (queue, name, wanted_hold));
  end if;
  perform from conveyor.paused_groups
  where (group_name, queue_name, job_name, hold) = (wanted_group, queue, name, wanted_hold) for update skip locked;
  return found or not exists (
    select from conveyor.paused_groups
    where (group_name, queue_name, job_name, hold) = (wanted_group, queue, name, wanted_hold));
end $$;

create function conveyor.add_pause(
  queue text, name text, wanted_group text, why text, ends_at timestamptz, wanted_hold text, actor text
) returns setof conveyor.paused_groups language plpgsql set lock_timeout = '5s'
set enable_seqscan = off set jit = off as $$
begin
  if ends_at <= statement_timestamp() then
    raise check_violation using message = format(
      'the pause would end at %s, which has passed: it is now %s', ends_at, statement_timestamp());
  end if;
  perform conveyor.act_as(actor, null);
  -- ON CONFLICT makes a race at REPEATABLE READ a serialization failure, which clients retry.
  if wanted_group = '__all__' then
    insert into conveyor.paused_job_names (queue_name, job_name, hold, reason, expires_at)
    values (queue, name, wanted_hold, why, ends_at) on conflict do nothing;
    return query select *, wanted_group from conveyor.paused_job_names
      where (queue_name, job_name, hold) = (queue, name, wanted_hold);
  else
    insert into conveyor.paused_groups as p (group_name, queue_name, job_name, hold, reason, expires_at)
    values (wanted_group, queue, name, wanted_hold, why, ends_at)
    on conflict on constraint paused_groups_pkey do update  -- It has raced with a load that took no lock.
    set reason = coalesce(why, p.reason), expires_at = conveyor.later_end(p.expires_at, ends_at);
    return query select * from conveyor.paused_groups
      where (group_name, queue_name, job_name, hold) = (wanted_group, queue, name, wanted_hold);
  end if;
  perform conveyor.act_as(null, null);
exception when lock_not_available then
  raise lock_not_available using message = format(
    'nothing was paused: an open transaction is changing the pause of %s under hold %s. '
    'End that transaction, or pause under another hold',
    conveyor.describe_target(queue, name, wanted_group), to_json(wanted_hold));
end $$;

-- Returns the pauses that it lifted. The default hold also stands for those of a group's failed ordered
-- jobs, but only if it lifts nothing else. So ending another pause never skips such a job unseen.
create function conveyor.lift_pauses(
  queue text, name text, wanted_group text, why text, wanted_hold text, force boolean, actor text, ramp interval
) returns setof conveyor.paused_groups language plpgsql set lock_timeout = '5s'
set enable_seqscan = off set jit = off as $$
begin
  perform conveyor.check_pause_name('queue_name', queue), conveyor.check_pause_name('job_name', name);
  perform conveyor.act_as(actor, why);
  if wanted_group = '__all__' then
    return query
      with lifted as (
        delete from conveyor.paused_job_names
        where (queue_name, job_name) = (queue, name) and (force or hold = wanted_hold) returning *)
      select *, wanted_group from lifted where expires_at is null or expires_at > statement_timestamp();
  else
    return query
      with lifted as (
        delete from conveyor.paused_groups
        where (group_name, queue_name, job_name) = (wanted_group, queue, name) and (force or hold = wanted_hold)
        returning *)
      select * from lifted where expires_at is null or expires_at > statement_timestamp();
    if not found and wanted_hold = 'default' then
      return query
        delete from conveyor.paused_groups
        where (group_name, queue_name, job_name) = (wanted_group, queue, name)
          and conveyor.is_order_hold(paused_by, hold)
        returning *;
    end if;
  end if;
  if found and ramp is not null then
    perform conveyor.start_ramp(queue, name, ramp, wanted_group);
  end if;
  perform conveyor.act_as(null, null);
exception when lock_not_available then
  raise lock_not_available using message = format(
    'nothing was resumed: an open transaction is changing the pause of %s. End that transaction first',
    conveyor.describe_target(queue, name, wanted_group));
end $$;

-- It is volatile, so it sees what the calling statement has just lifted.
create function conveyor.has_any_pause() returns boolean language plpgsql
set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return (select min(queue_name) from conveyor.paused_job_names) is not null
      or (select min(group_name) from conveyor.paused_groups) is not null;
end $$;

create function conveyor.pause(
  queue_name text, job_name text default '__all__', reason text default null,
  expires_at timestamptz default null, hold text default 'default', actor text default null
) returns setof conveyor.paused_job_names language sql as $$
  select p.queue_name, p.job_name, p.hold, p.reason, p.paused_by, p.paused_at, p.expires_at
  from conveyor.add_pause(queue_name, job_name, '__all__', reason, expires_at, hold, actor) p
$$;

create function conveyor.resume(
  queue_name text, job_name text default '__all__', reason text default null,
  hold text default 'default', force boolean default false, actor text default null,
  ramp interval default null
) returns setof conveyor.paused_job_names language sql as $$
  select p.queue_name, p.job_name, p.hold, p.reason, p.paused_by, p.paused_at, p.expires_at
  from conveyor.lift_pauses(queue_name, job_name, '__all__', reason, hold, force, actor, ramp) p
$$;

create function conveyor.pause_group(
  queue_name text, group_name text, job_name text default '__all__', reason text default null,
  expires_at timestamptz default null, hold text default 'default', actor text default null
) returns setof conveyor.paused_groups language sql as $$
  select * from conveyor.add_pause(
    queue_name, job_name, conveyor.check_one_group(group_name), reason, expires_at, hold, actor)
$$;

create function conveyor.resume_group(
  queue_name text, group_name text, job_name text default '__all__', reason text default null,
  hold text default 'default', force boolean default false, actor text default null,
  ramp interval default null
) returns setof conveyor.paused_groups language sql as $$
  select * from conveyor.lift_pauses(
    queue_name, job_name, conveyor.check_one_group(group_name), reason, hold, force, actor, ramp)
$$;

-- An expired row already holds nothing. Removing it records the expiry and wakes the workers. Returns
-- whether to call again at once.
create function conveyor.remove_expired_pauses() returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set enable_sort = off set jit = off as $$
declare
  of_groups integer;
begin
  perform set_config('lock_timeout', '2s', true);  -- lasts through the barrier at commit
  delete from conveyor.paused_job_names where ctid = any (array(
    select ctid from conveyor.paused_job_names where expires_at <= statement_timestamp()
    order by expires_at limit 500 for update skip locked));
  if found then  -- With those of groups in the same commit, every queue would wait for them all.
    return true;
  end if;
  delete from conveyor.paused_groups where ctid = any (array(
    select ctid from conveyor.paused_groups where expires_at <= statement_timestamp()
    order by expires_at limit 100 for update skip locked));
  get diagnostics of_groups = row_count;
  return of_groups = 100;
end $$;

-- Every listener looks again at this time, so groups are left out. A claim times its own look at those.
create function conveyor.next_pause_expiry() returns timestamptz language plpgsql
set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return (select expires_at from conveyor.active_pauses where expires_at > statement_timestamp()
          order by expires_at limit 1);
end $$;
