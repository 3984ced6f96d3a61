-- What follows from a change to a job, whoever made it: wake-ups, flows, groups, expiry and lifecycle events.

-- Who wants lifecycle events. A listener renews its rows, so a crash leaves nothing for long.
create unlogged table conveyor.watchers (
  queue_name text collate "C",
  listener   text collate "C",
  job_ids    bigint[],  -- null: every job of the queue
  expires_at timestamptz not null,
  primary key (queue_name, listener)
);
comment on table conveyor.watchers is 'conveyor-pg: private; subscribers to lifecycle events';

-- Whether a new job's id is the lowest of its statement so far, so that the trigger below must fire for it.
-- A setting remembers that id. It is negative while there is only one such job, which allows a shortcut.
create function conveyor.opens_insert(id bigint) returns boolean language plpgsql as $$
declare
  lowest constant bigint := nullif(current_setting('conveyor_pg.lowest_id', true), '')::bigint;
begin
  if lowest between 0 and id then
    return false;
  end if;
  return set_config('conveyor_pg.lowest_id', case when lowest is null then -id else least(abs(lowest), id) end::text, true) <> ''
     and (abs(lowest) < id) is not true;
end $$;

-- Appends the tickets and the expiries of new jobs. It runs once for a statement, and finds that statement's
-- rows from the first one's id. A trigger with a transition table would slow the adds that need neither.
-- What it appends for other adds' rows does no harm.
create function conveyor.on_jobs_inserted() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_sort = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  is_alone constant boolean := current_setting('conveyor_pg.lowest_id') like '-%';
  forgotten constant text := set_config('conveyor_pg.lowest_id', '', true);  -- cheaper than PERFORM
  has_expiries boolean;
begin
  if is_alone and new.expires_at is null and new.state = 'waiting' and new.group_name::conveyor.label is not null then
    insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
    values (new.queue_name, new.group_name, new.name, new.priority, new.ordered, new.id);
    return null;
  end if;
  with lanes as (
    select queue_name, group_name, name, priority, ordered, min(id) filter (where state = 'waiting') as first_id,
           count(expires_at) as expiring
    from conveyor.jobs where id >= new.id and (group_name is not null or ordered or expires_at is not null) is true
    group by 1, 2, 3, 4, 5
  ), issued as (
    insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
    select queue_name, group_name, name, priority, ordered, first_id from lanes
    where case when conveyor.check_group(group_name, ordered) then group_name is not null and first_id is not null end
    order by first_id)
  select max(expiring) > 0 into has_expiries from lanes;
  if has_expiries then
    insert into conveyor.expiries
    select queue_name, expires_at, id, ordered or num_nonnulls(parent_id, dedup_key) > 0 from conveyor.jobs
    where id >= new.id and (expires_at is not null) is true;
  end if;
  return null;
end $$;

create trigger inserted after insert on conveyor.jobs for each row
  when ((new.group_name is not null or new.ordered or new.expires_at is not null) and conveyor.opens_insert(new.id))
  execute function conveyor.on_jobs_inserted();

-- A worker's call looks for watchers once, and sets this if there are none.
create function conveyor.is_unwatched() returns boolean language sql stable
  return current_setting('conveyor_pg.unwatched', true) is not distinct from 'on';

create function conveyor.on_job_changed() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  is_finished constant boolean := new.state in ('completed', 'failed', 'cancelled');
begin
  -- Finish what a hand-written UPDATE left undone. A BEFORE trigger would slow every claim.
  if new.state = 'waiting' and new.run_at > clock_timestamp() then
    update conveyor.jobs set state = 'delayed'
    where id = new.id and (state = 'waiting' and run_at = new.run_at) is true;
  elsif is_finished <> (new.finished_at is not null) then
    update conveyor.jobs set finished_at = case when is_finished then statement_timestamp() end, failure_cause = null
    where id = new.id and (state = new.state) is true;
  end if;

  if new.state in ('waiting', 'delayed') then
    perform conveyor.wake(new.queue_name);
    if new.superseded_by is not null or new.on_child_failure is not null and old.state = 'active' then
      perform conveyor.hold_back(array[new.id]);
    end if;
  elsif is_finished and new.is_key_shared and new.state <> old.state then
    perform conveyor.recheck_key(new);
  end if;
  if new.failure_cause = 'child' and old.state = 'active' then
    perform conveyor.reopen_steps(new);
  end if;
  if new.group_name is not null or old.group_name is not null or new.ordered then
    perform conveyor.follow_group_change(old, new);
  end if;
  if new.expires_at is not null or old.expires_at is not null then
    perform conveyor.follow_expiry_change(old, new);
  end if;
  if new.parent_id is not null and new.state <> old.state
     and (is_finished or old.state in ('completed', 'failed', 'cancelled')) then
    perform conveyor.recheck_parent(new.parent_id), conveyor.wake(new.queue_name);
  end if;

  if not conveyor.is_unwatched() and (new.state, new.progress) is distinct from (old.state, old.progress) then
    -- The channel's name is rewritten for each schema: see JOB_EVENTS_CHANNEL in _sql.py.
    perform pg_notify('conveyor_pg_bf36d0af0da5bf9522ffaae29c4ccb24', json_build_array(
      case new.state when old.state then 'progress' else new.state end, new.id, new.queue_name, new.name,
      new.attempt, case when octet_length(new.progress::text) <= 4000 then new.progress end)::text)
    from conveyor.watchers
    where queue_name = new.queue_name and expires_at > statement_timestamp()
      and (job_ids is null or new.id = any (job_ids))
    limit 1;
  end if;
  return null;
end $$;

-- Nothing follows from a claim or from most completions, unless someone is watching, so they flip `quiet_toggle`.
-- The server parses a WHEN clause again for each statement, and a plainer condition would cost a fetch 7% more.
create constraint trigger changed after update on conveyor.jobs
  deferrable initially deferred for each row when (new.quiet_toggle = old.quiet_toggle)
  execute function conveyor.on_job_changed();

create function conveyor.on_job_deleted() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  if old.dedup_key is not null then
    delete from conveyor.dedup_keys where ctid = any (array(
      select ctid from conveyor.dedup_keys
      where queue_name = old.queue_name and key = any (conveyor.keys_to_lock(old.dedup_key, old.group_name, true))
        and job_id = old.id for update skip locked));
  end if;
  if old.is_key_shared and old.finished_at is null then
    perform conveyor.recheck_key(old);
  end if;
  if old.group_name is not null then
    perform conveyor.follow_group_change(old, null);
  end if;
  if old.expires_at is not null then
    perform conveyor.follow_expiry_change(old, null);
  end if;
  if old.has_steps then
    delete from conveyor.steps where job_id = old.id;
  end if;
  if old.failure_cause = 'child' then
    delete from conveyor.failed_parents where ctid = any (array(
      select ctid from conveyor.failed_parents
      where (queue_name, job_id) = (old.queue_name, old.id) for update skip locked));
  end if;
  if old.state <> 'completed' and conveyor.is_needed_by(old.parent_id) then
    perform conveyor.recheck_parent(old.parent_id);
  end if;
  return null;
end $$;

create trigger deleted after delete on conveyor.jobs for each row
  when (old.dedup_key is not null or old.parent_id is not null and old.state <> 'completed' or old.failure_cause = 'child'
        or old.state <> 'completed' and old.ordered or old.state = 'active' and old.group_name is not null
        or old.expires_at is not null or old.has_steps)
  execute function conveyor.on_job_deleted();
