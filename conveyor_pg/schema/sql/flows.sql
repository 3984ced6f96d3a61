-- Flows. A parent's state is worked out from its children's rows, never counted, so no retry or
-- removal can leave it wrong. A child that finishes only asks for its parent to be checked, by a row
-- in flow_checks. So it never waits for its parent's row. That request is seen only once it has
-- committed, so two siblings that finish together cannot each miss the other.
--
-- A job that waits for another with its dedup_key is checked in the same way.
--
-- A parent's on_child_failure is one of these:
--   'fail', 'ignore'  as it was given
--   'pass NAME'       a link of a chain: 'fail', and its child's result becomes the key NAME of its data, or all of it
--   'steps'           its steps have added children, and decide what it waits for: see step_children.sql

create table conveyor.flow_checks (
  parent_id  bigint not null,
  -- If these are set, the jobs that wait for this key are checked too.
  queue_name text collate "C",
  dedup_key  text collate "C",
  job_name   text collate "C",
  group_name text collate "C"
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
create index flow_checks_by_parent on conveyor.flow_checks (parent_id);
alter table conveyor.flow_checks replica identity full;
comment on table conveyor.flow_checks is 'conveyor-pg: private; parents whose children have changed';

-- Any process may be the one that fails a parent, so the news waits here for a worker of its queue.
create table conveyor.failed_parents (
  queue_name text collate "C",
  job_id     bigint,
  primary key (queue_name, job_id)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
comment on table conveyor.failed_parents is 'conveyor-pg: private; failures that no worker has announced yet';

create function conveyor.recheck_parent(parent bigint) returns void language plpgsql as $$
begin
  insert into conveyor.flow_checks (parent_id) values (parent);
  perform conveyor.wake(queue_name) from conveyor.jobs where id = parent;
end $$;

create function conveyor.recheck_key(job conveyor.jobs) returns void language plpgsql as $$
begin
  insert into conveyor.flow_checks (parent_id, queue_name, dedup_key, job_name, group_name)
  values (job.id, job.queue_name, job.dedup_key, job.name, job.group_name);
  perform conveyor.wake(job.queue_name);
end $$;

-- A child outlives retention, and cannot be removed alone, until its parent has completed or gone.
create function conveyor.is_needed_by(parent bigint) returns boolean language plpgsql stable
set enable_seqscan = off set jit = off as $$
begin
  return parent is not null
     and exists (select from conveyor.jobs where id = parent and (state <> 'completed') is true);
end $$;

-- Any one child in one of these states. The state is no constant, so that only jobs_by_parent fits.
create function conveyor.child_in(parent bigint, states text[]) returns bigint language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return (select child.id from unnest(states) wanted,
          lateral (select id from conveyor.jobs where parent_id = parent and state = wanted limit 1) child limit 1);
end $$;

create function conveyor.unfinished_child(parent bigint) returns bigint language sql stable
  return conveyor.child_in(parent, '{waiting,active,waiting-children,delayed}');

create function conveyor.fails_with_child(on_child_failure text) returns boolean language sql immutable
  return on_child_failure not in ('ignore', 'steps');

-- Whether a job that is in waiting-children must stay there for its children.
create function conveyor.must_wait_for_children(parent bigint, on_child_failure text) returns boolean language sql stable
  return case on_child_failure when 'steps' then conveyor.awaits_only_children(parent)
                               else conveyor.unfinished_child(parent) is not null end;

-- A child that a parent has failed for. It runs as its owner, so that any role can have a job explained.
create function conveyor.child_to_blame(parent bigint) returns bigint language plpgsql stable
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  return case (select on_child_failure from conveyor.jobs where id = parent)
    when 'steps' then (conveyor.uncaught_children(parent))[1] else conveyor.child_in(parent, '{failed,cancelled}') end;
end $$;

-- The data of a chain's link, once the link before it has completed.
create function conveyor.with_passed_result(link bigint, on_child_failure text, own jsonb) returns jsonb
language plpgsql stable as $$
declare
  child constant bigint := conveyor.child_in(link, '{completed}');
  parameter constant text := substr(on_child_failure, length('pass ') + 1);
begin
  return coalesce((
    select case parameter when '' then coalesce(result, 'null') else own || jsonb_build_object(parameter, result) end
    from conveyor.jobs where id = child), own);
end $$;

-- A parent that release 0.1 failed has no failure_cause until the upgrade has filled it in.
create function conveyor.has_failed_for_child(job conveyor.jobs) returns boolean language sql immutable as $$
  select job.state = 'failed' and coalesce(
    job.failure_cause = 'child', job.claim = 0 and job.errors -> -1 ->> 'type' = 'ChildFailed', false)
$$;

-- The error of a parent that this child stops. Its `cause` is what went wrong at the bottom of the
-- flow, and is handed up unchanged, so a message does not grow with the depth.
create function conveyor.child_error(child_id bigint) returns jsonb language sql stable as $$
  select jsonb_build_object('type', 'ChildFailed', 'cause', coalesce(inherited, 'job ' || own),
                            'message', 'its child ' || coalesce(what || ' failed, because ' || inherited, own))
  from conveyor.jobs c, lateral (select concat(id, ' (', name, ')'), errors -> -1 offset 0) last (what, error),
  lateral (select case when conveyor.has_failed_for_child(c) then error ->> 'cause' end,
                  concat(what, case when failure_cause = 'expiry' then ' expired' when state = 'cancelled' then ' was cancelled' else concat(
                    ' failed', ': ' || (error ->> 'type'), ': ' || nullif(left(error ->> 'message', 2000), '')) end)
          ) told (inherited, own)
  where id = child_id
$$;

-- For jobs that an attempt has just given back, and whose rows the caller has locked. One that has been
-- superseded meanwhile is cancelled, and a parent whose child has been retried waits for it. So does a job
-- that is suspended with nothing else to wake it.
create function conveyor.hold_back(ids bigint[]) returns void language plpgsql as $$
begin
  update conveyor.jobs
  set state = case when superseded_by is null then 'waiting-children' else 'cancelled' end,
      finished_at = case when superseded_by is not null then statement_timestamp() end,
      run_at = case on_child_failure when 'steps' then statement_timestamp() else run_at end
  where id = any (ids) and (state in ('waiting', 'delayed') and case
    when superseded_by is not null then true
    when on_child_failure = 'steps' and run_at < '9000-01-01T00:00Z' then false
    else conveyor.must_wait_for_children(id, on_child_failure) end) is true;
end $$;

-- Gives each of these locked jobs the state that its children, or the jobs with its key, call for. A
-- parent that failed for a child revives with it, and one that has expired is left to end for that. Returns
-- the parents of those that it fails.
create function conveyor.judge_jobs(ids bigint[]) returns bigint[] language plpgsql as $$
declare
  above bigint[];
begin
  with judged as materialized (
    select ctid as location, state as was, culprit, ahead, case
      when culprit is not null then 'failed'
      when on_child_failure = 'steps' and state in ('waiting', 'delayed')
        then case when conveyor.has_children_to_collect(id) then 'waiting' else state end
      when ahead is not null or conveyor.must_wait_for_children(id, on_child_failure) then 'waiting-children'
      when run_at > statement_timestamp() then 'delayed' else 'waiting' end as verdict
    from conveyor.jobs j, lateral (
      select case when conveyor.fails_with_child(on_child_failure) then conveyor.child_in(id, '{failed,cancelled}')
                  when on_child_failure = 'steps' and state = 'failed' then conveyor.child_to_blame(id) end,
             case when dedup_key is not null and state = 'waiting-children' then conveyor.job_ahead(j) end
      offset 0) obstacles (culprit, ahead)
    where id = any (ids)
      and (state in ('waiting-children', 'waiting', 'delayed') and not conveyor.is_expired(state, expires_at)
           or conveyor.has_failed_for_child(j)) is true
  ), changed as (
    update conveyor.jobs p
    set state = verdict,
        run_at = case verdict when 'waiting' then statement_timestamp() else run_at end,  -- its wait starts now
        finished_at = case verdict when 'failed' then statement_timestamp() end,
        data = case when on_child_failure ^@ 'pass ' and verdict in ('waiting', 'delayed')
                    then conveyor.with_passed_result(id, on_child_failure, data) else data end,
        failure_cause = case verdict when 'failed' then 'child' end,
        errors = conveyor.with_error(errors, case verdict when 'failed' then conveyor.child_error(culprit) end)
    from judged where p.ctid = location and was <> verdict
    returning id, queue_name, parent_id, state
  ), marked as (  -- The job ahead must ask for a check when it ends. This request makes it do so.
    insert into conveyor.flow_checks (parent_id, queue_name, dedup_key, job_name, group_name)
    select first.* from judged, lateral (
      select id, queue_name, dedup_key, name, group_name from conveyor.jobs
      where id = ahead and is_key_shared is null offset 0) first
    where ahead is not null
  ), noted as (
    insert into conveyor.failed_parents select queue_name, id from changed where state = 'failed'
    on conflict do nothing)
  select array_remove(array_agg(parent_id), null) into above from changed
  where case when state = 'failed' then conveyor.wake(queue_name) is not null end;
  return above;
end $$;

-- Judges one batch of jobs, of any queue, and waits for no row. Returns the seconds until it
-- should be called again, or null if there was nothing to do.
create function conveyor.advance_flows() returns float8 language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  batch constant integer := 2000;
  locked bigint[];
  key_checks conveyor.flow_checks[];
  effort integer := 0;
begin
  -- The limit comes after the locks, so a parent that a console has locked holds up no other.
  with taken as (
    delete from conveyor.flow_checks c where ctid = any (array(
      select ctid from conveyor.flow_checks n
      where exists (select from conveyor.jobs where id = n.parent_id for no key update skip locked)
         or not exists (select from conveyor.jobs where id = n.parent_id offset 0)
      order by parent_id limit batch for update skip locked))
    returning parent_id, dedup_key, c as request)
  select array_agg(distinct parent_id), array_agg(request) filter (where dedup_key is not null)
  into locked, key_checks from taken;
  if locked is null then
    return case when exists (select from conveyor.flow_checks) then 0.1 end;
  end if;
  perform set_config('conveyor_pg.unwatched', '', true);  -- these parents may be in other queues

  if key_checks is not null then
    update conveyor.jobs set is_key_shared = true
    where id = any (array(select parent_id from unnest(key_checks))) and finished_at is null and is_key_shared is null;
    insert into conveyor.flow_checks (parent_id)
    select distinct conveyor.next_in_line(queue_name, dedup_key, job_name, group_name)
    from (select distinct queue_name, dedup_key, job_name, group_name from unnest(key_checks)) keys;
  end if;

  -- A failure climbs many levels in one call. The rest is reached through the checks that it leaves.
  loop
    effort := effort + cardinality(locked) + 10;
    locked := conveyor.judge_jobs(locked);
    exit when (effort < batch and locked <> '{}') is not true;
    locked := array(select id from conveyor.jobs where id = any (locked) for no key update skip locked);
  end loop;
  return 0;
end $$;
