-- Changing jobs by hand. Each function checks the state again under the row's lock, and says
-- which of the given jobs it changed, or how many. None of them touches a pause.
--
-- Flows are walked a whole set at a time, through the primary key and jobs_by_parent, so the cost is
-- linear in the jobs reached whatever their shape. Generic plans keep each IN (SELECT ...) hashed.

-- The jobs and all of their descendants.
create function conveyor.with_descendants(ids bigint[]) returns bigint[] language sql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  with recursive tree (id) as (
    select unnest(ids)
    union
    select child.id from tree, lateral (select id from conveyor.jobs where parent_id = tree.id offset 0) child)
  select array_agg(id) from tree
$$;

create function conveyor.common_ids(ids bigint[], others bigint[]) returns bigint[] language sql immutable
  return case when ids = others then ids else array(select unnest(ids) intersect select unnest(others)) end;

-- Takes every lock that a change needs, in the order of an add: the keys of the jobs in `keyed`, and
-- then rows by id. A transaction of several adds has no order, so this also lets go of all that it has
-- taken, and tries again, well before the server would end either side for a deadlock.
create function conveyor.lock_jobs(ids bigint[], keyed bigint[] default '{}') returns void language plpgsql
set lock_timeout = '5s' as $$
declare
  give_up_at constant timestamptz := clock_timestamp() + current_setting('lock_timeout')::interval;
  first_in_line bigint[];
begin
  perform set_config('lock_timeout', ceil(date_part('epoch', current_setting('deadlock_timeout')::interval) * 250)::text, true);
  loop
    begin
      if keyed <> '{}' then
        insert into conveyor.dedup_keys (queue_name, key, job_id)
        select queue_name, key, max(id)
        from conveyor.jobs, unnest(conveyor.keys_to_lock(dedup_key, group_name, dedup_scope is not null)) key
        where id = any (keyed) group by 1, 2 order by 1, 2
        on conflict (queue_name, key) do update set job_id = excluded.job_id;
        first_in_line := array(
          select job_id from (select distinct queue_name, dedup_key, case when dedup_scope is null then name end as name, group_name
                              from conveyor.jobs where id = any (keyed)) keys,
                             conveyor.jobs_in_line(queue_name, dedup_key, name, group_name));
      end if;
      perform from conveyor.jobs where id = any (ids || first_in_line) order by id for no key update;
      return;
    exception when lock_not_available then
      if clock_timestamp() > give_up_at then
        raise lock_not_available using message = 'an open transaction has kept one of these jobs locked for 5 s';
      end if;
      perform pg_sleep(0.02);
    end;
  end loop;
end $$;

create function conveyor.unfinished_among(ids bigint[]) returns bigint[] language sql stable
set enable_seqscan = off set jit = off
  return array(select id from conveyor.jobs where id = any (ids)
                                              and (state not in ('completed', 'failed', 'cancelled')) is true);

-- A running job is only asked: it stays active until its handler returns.
create function conveyor.cancel_jobs(ids bigint[]) returns integer language plpgsql
set lock_timeout = '5s' set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  reached constant bigint[] := conveyor.unfinished_among(conveyor.with_descendants(conveyor.unfinished_among(ids)));
  changed bigint[];
  stepping bigint[];
  asked integer;  -- It is counted only so that the notifications are sent.
begin
  perform conveyor.lock_jobs(reached);
  with cancelled as (
    update conveyor.jobs
    set state = case state when 'active' then 'active' else 'cancelled' end,
        finished_at = case when state <> 'active' then statement_timestamp() end,
        cancel_requested = case when state = 'active' then true end
    where id = any (reached) and (state not in ('completed', 'failed', 'cancelled')) is true
    returning id, state, queue_name, on_child_failure)
  select array_agg(id), array_agg(id) filter (where on_child_failure = 'steps'),
         count(case when state = 'active' then pg_notify('conveyor', 'cancel:' || queue_name)::text end)
  into changed, stepping, asked from cancelled;
  if stepping is not null then  -- A step may have added children while this call waited for its locks.
    perform conveyor.cancel_jobs(array_agg(id))
    from (select unnest(conveyor.unfinished_among(conveyor.child_ids(parent))) from unnest(stepping) parent
          except select unnest(reached)) missed (id)
    having count(*) > 0;
  end if;
  return cardinality(conveyor.common_ids(ids, changed));
end $$;

-- Whether a parent is running, or has steps that would read its children's results in a replay.
create function conveyor.may_read_results(parent bigint) returns boolean language plpgsql stable as $$
begin
  return parent is not null and exists (
    select from conveyor.jobs
    where id = parent and (state = 'active' or state <> 'completed' and on_child_failure = 'steps') is true);
end $$;

create function conveyor.may_restart(job conveyor.jobs, with_completed boolean) returns boolean language sql stable as $$
  select job.superseded_by is null and (job.state in ('failed', 'cancelled') or with_completed and job.state = 'completed'
    and not conveyor.may_read_results(job.parent_id))
$$;

-- A retry keeps a time that is still to come, unless that was a backoff, a snooze or a step's wait.
create function conveyor.keeps_its_time(job conveyor.jobs) returns boolean language sql immutable as $$
  select job.claim = 0 or job.state <> 'cancelled'
$$;

-- The jobs that a retry of `ids` reaches, those of them that have a dedup_key, and the parents that it may hold back.
create function conveyor.jobs_to_restart(
  ids bigint[], with_completed boolean default false, out chosen bigint[], out keyed bigint[], out parents bigint[]
) language plpgsql stable set enable_seqscan = off set enable_bitmapscan = off
set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  with recursive stopped as (
    select id, claim, finished_at, on_child_failure, parent_id, dedup_key is not null as has_key from conveyor.jobs j
    where id = any (ids) and conveyor.may_restart(j, with_completed) is true
    union
    select child.* from stopped, lateral (
      select each.* from unnest('{failed,cancelled}'::text[]) ending, lateral (
        select id, claim, finished_at, on_child_failure, parent_id, dedup_key is not null from conveyor.jobs
        where parent_id = stopped.id and state = ending offset 0) each
      where conveyor.fails_with_child(stopped.on_child_failure)
         or ending = 'cancelled' and (stopped.claim = 0 or each.finished_at >= stopped.finished_at)
      union all
      select each.* from unnest(case stopped.on_child_failure when 'steps' then conveyor.children_to_restart(stopped.id) end) wanted,
      lateral (select id, claim, finished_at, on_child_failure, parent_id, dedup_key is not null from conveyor.jobs
               where id = wanted offset 0) each) child
    where stopped.on_child_failure is not null
  ), above (id) as (  -- their parents, and further up for as long as those failed for a child
    select parent_id from stopped
    union
    select (select parent_id from conveyor.jobs j where id = above.id and conveyor.has_failed_for_child(j) is true)
    from above where id is not null)
  select array_agg(id), array_agg(id) filter (where has_key), array(select id from above where id is not null)
  into chosen, keyed, parents from stopped;
end $$;

-- Failed or cancelled jobs start again with all of their attempts, unless they have been superseded. So
-- do the descendants that would stop a parent, and those that were cancelled with it. An expiry that
-- has passed is dropped. A completed job loses its result, progress and steps. Returns every job that it has changed.
create function conveyor.restart_with_flows(ids bigint[], with_completed boolean default false) returns bigint[] language plpgsql
set lock_timeout = '5s' set enable_seqscan = off set enable_bitmapscan = off
set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  chosen bigint[];
  keyed bigint[];
  parents bigint[];
  held_back bigint[];
  to_check bigint[];
  stepped bigint[];
begin
  select * into chosen, keyed, parents from conveyor.jobs_to_restart(ids, with_completed);
  -- A parent that is running is locked too, so that it sees this change if its attempt gives it back.
  perform conveyor.lock_jobs(chosen || parents, keyed);
  if with_completed then
    stepped := array(select id from conveyor.jobs j
                     where id = any (chosen) and (has_steps and state = 'completed' and conveyor.may_restart(j, true)) is true);
  end if;
  perform conveyor.set_endings_aside(array(
    select ctid from conveyor.jobs j where id = any (chosen) and conveyor.may_restart(j, with_completed) is true
    union
    select ctid from conveyor.jobs j where id = any (parents) and conveyor.has_failed_for_child(j) is true), 100);

  with restarted as (
    update conveyor.jobs j
    set state = case when dedup_key is null and (on_child_failure is null or on_child_failure = 'steps' and failure_cause is distinct from 'child')
                     then 'waiting' else 'waiting-children' end,
        attempt = 0, stalls = 0, finished_at = null, failure_cause = null, cancel_requested = null,
        result = case when state <> 'completed' then result end, progress = case when state <> 'completed' then progress end,
        started_at = case when state <> 'completed' then started_at end,
        logs = case state when 'completed' then logs || '"(It completed here, and was then retried.)"' else logs end,
        run_at = greatest(statement_timestamp(), case when conveyor.keeps_its_time(j) then run_at end),
        is_key_shared = case when dedup_key is not null then true end,
        expires_at = case when expires_at > statement_timestamp() then expires_at end
    where id = any (chosen) and conveyor.may_restart(j, with_completed) is true
    returning id, state)
  select array_agg(id), array_agg(id) filter (where state = 'waiting-children') into chosen, to_check from restarted;
  if stepped <> '{}' then
    perform conveyor.forget_steps(stepped);
  end if;
  with held as (  -- in this commit, so that no caller sees the old failure after its retry
    update conveyor.jobs j set state = 'waiting-children', finished_at = null, failure_cause = null,
      expires_at = case when state <> 'failed' or expires_at > statement_timestamp() then expires_at end
    where id = any (parents)
      and (state in ('waiting', 'delayed') and on_child_failure is distinct from 'steps' or conveyor.has_failed_for_child(j)) is true
    returning id)
  select array_agg(id) into held_back from held;
  insert into conveyor.flow_checks (parent_id) select unnest(to_check || held_back);
  perform conveyor.wake(queue_name) from conveyor.jobs where id = any (to_check || held_back);
  return coalesce(chosen || held_back, '{}');
end $$;

create function conveyor.restart_jobs(ids bigint[]) returns integer language sql as $$
  select cardinality(conveyor.common_ids(ids, conveyor.restart_with_flows(ids)))
$$;

-- For consoles: select conveyor.retry_jobs('emails', 'send-email');
create function conveyor.retry_jobs(queue_name text, job_name text default '__all__') returns integer
language sql as $$
  select conveyor.check_pause_name('queue_name', queue_name), conveyor.check_pause_name('job_name', job_name);
  select conveyor.restart_jobs(array(
    select id from conveyor.jobs j
    where state = 'failed' and j.queue_name = retry_jobs.queue_name and job_name in (name, '__all__')))
$$;

-- Those of the jobs that are in one of `states`, and that an action may take.
--   remove: any that no parent needs.
--   clean:  the same, less a flow that still has work, and a job whose dedup_window is open.
--   purge:  those of which nothing has started, themselves or below.
create function conveyor.removable_jobs(ids bigint[], states text[], action text) returns bigint[] language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  chosen bigint[];
  parents bigint[];
begin
  select coalesce(array_agg(id order by id), '{}'), array_agg(id) filter (where on_child_failure is not null)
  into chosen, parents from conveyor.jobs
  where id = any (ids) and (state = any (states) and case
    when action = 'purge' then claim = 0
    when action = 'clean' and dedup_until > statement_timestamp() then false
    else parent_id is null or not conveyor.is_needed_by(parent_id) end) is true;
  if parents is null or action = 'remove' then
    return chosen;
  end if;
  return array(
    with recursive busy (id) as (  -- the descendants that are in the way, and all that are above them
      select id from conveyor.jobs
      where id = any (array(select unnest(conveyor.with_descendants(parents))))
        and case action when 'purge' then claim > 0 else finished_at is null end
      union
      select (select parent_id from conveyor.jobs where id = busy.id) from busy where id is not null)
    select unnest(chosen) except select id from busy order by 1);
end $$;

-- Deletes the removable jobs, each with its descendants, but leaves any that is running. A job that a
-- parent needs is cancelled instead, so that the parent learns of it. Returns every job reached.
create function conveyor.remove_with_flows(ids bigint[], states text[], action text) returns bigint[] language plpgsql
set lock_timeout = '5s' set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  seen constant bigint[] := conveyor.removable_jobs(ids, states, action);
  reached bigint[] := conveyor.with_descendants(seen);
  chosen bigint[];
  needed bigint[] := '{}';
  doomed bigint[];
begin
  perform conveyor.lock_jobs(reached);
  chosen := conveyor.removable_jobs(seen, states, action);
  if chosen <> seen then
    reached := conveyor.with_descendants(chosen);
  end if;
  if action = 'purge' then
    needed := array(select id from conveyor.jobs
                    where id = any (chosen) and (parent_id is not null and conveyor.is_needed_by(parent_id)) is true);
  end if;
  doomed := case when needed = '{}' then reached
                 else conveyor.with_descendants(array(select unnest(chosen) except select unnest(needed))) end;
  perform conveyor.set_endings_aside(array(select ctid from conveyor.jobs where id = any (doomed)), 100);
  delete from conveyor.jobs where id = any (doomed) and (state <> 'active') is true;
  perform conveyor.cancel_jobs(needed) where needed <> '{}';
  return coalesce(reached, '{}');
end $$;

-- Only release 0.1 calls these two.
create function conveyor.remove_jobs(ids bigint[], states text[], if_finished boolean) returns integer language sql as $$
  select cardinality(conveyor.common_ids(
    ids, conveyor.remove_with_flows(ids, states, case when if_finished then 'clean' else 'remove' end)))
$$;

create function conveyor.purge_jobs(ids bigint[]) returns integer language sql as $$
  select cardinality(conveyor.common_ids(ids, conveyor.remove_with_flows(ids, '{waiting,delayed,waiting-children}', 'purge')))
$$;
