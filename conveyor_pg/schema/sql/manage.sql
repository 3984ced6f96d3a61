-- Changing jobs by hand. Each function checks the state again under the row's lock, and returns
-- how many of the given jobs it changed. None of them touches a pause.

-- The jobs and all of their descendants.
create function conveyor.with_descendants(ids bigint[]) returns bigint[] language sql stable as $$
  with recursive tree (id) as (
    select unnest(ids)
    union
    select child.id from tree, lateral (select id from conveyor.jobs where parent_id = tree.id offset 0) child)
  select array_agg(id) from tree
$$;

-- A running job is only asked: it stays active until its handler returns.
create function conveyor.cancel_jobs(ids bigint[]) returns integer
language plpgsql set lock_timeout = '5s' as $$
declare
  changed integer;
  asked integer;
begin
  with cancelled as (
    update conveyor.jobs
    set state = case state when 'active' then 'active' else 'cancelled' end,
        finished_at = case when state <> 'active' then statement_timestamp() end,
        cancel_requested = case when state = 'active' then true end
    where id = any (conveyor.with_descendants(array(
            select id from conveyor.jobs where id = any (ids) and finished_at is null)))
      and (state not in ('completed', 'failed', 'cancelled')) is true
    returning id, state, queue_name)
  select count(*) filter (where id in (select unnest(ids))),
         count(case when state = 'active' then pg_notify('conveyor', 'cancel:' || queue_name)::text end)
  into changed, asked from cancelled;
  return changed;
end $$;

-- Failed or cancelled jobs start again with all of their attempts. For a parent that never ran,
-- so do the descendants that stopped it.
create function conveyor.restart_jobs(ids bigint[]) returns integer
language plpgsql set lock_timeout = '5s' as $$
declare
  changed integer;
begin
  with recursive stopped as (
    select id, claim, state, on_child_failure from conveyor.jobs
    where id = any (ids) and (state in ('failed', 'cancelled')) is true
    union
    select child.* from stopped, lateral (
      select id, claim, state, on_child_failure from conveyor.jobs
      where parent_id = stopped.id and state in ('failed', 'cancelled') offset 0) child
    where stopped.claim = 0 and (stopped.on_child_failure = 'fail' or child.state = 'cancelled')
  ), restarted as (
    update conveyor.jobs
    set state = case when on_child_failure is null then 'waiting' else 'waiting-children' end,
        attempt = 0, stalls = 0, finished_at = null, failure_cause = null, cancel_requested = null,
        run_at = statement_timestamp()
    where id = any (array(select id from stopped)) and (state in ('failed', 'cancelled')) is true
    returning id, state, parent_id
  ), above (id) as (  -- their parents, and further up for as long as those failed for a child
    select parent_id from restarted
    union
    select (select parent_id from conveyor.jobs
            where id = above.id and (state = 'failed' and failure_cause = 'child') is true)
    from above where id is not null
  ), held_back as (  -- in this commit, so that no caller sees the old failure after its retry
    update conveyor.jobs set state = 'waiting-children', finished_at = null, failure_cause = null
    where id = any (array(select id from above except select id from restarted))
      and (state in ('waiting', 'delayed') and claim = 0 or state = 'failed' and failure_cause = 'child') is true
    returning id
  ), noted as (
    insert into conveyor.flow_checks
    select id from restarted where state = 'waiting-children' union all select id from held_back)
  select count(*) into changed from restarted where id in (select unnest(ids));
  return changed;
end $$;

-- For consoles: select conveyor.retry_jobs('emails', 'send-email');
create function conveyor.retry_jobs(queue_name text, job_name text default '__all__') returns integer
language sql as $$
  select conveyor.check_pause_name('queue_name', queue_name), conveyor.check_pause_name('job_name', job_name);
  select conveyor.restart_jobs(array(
    select id from conveyor.jobs j
    where state = 'failed' and j.queue_name = retry_jobs.queue_name and job_name in (name, '__all__')))
$$;

-- Deletes the jobs that are in one of `states`, each with its descendants. A running job stays, and
-- so does a child whose parent needs it. With `if_finished`, so does a flow that still has work.
create function conveyor.remove_jobs(ids bigint[], states text[], if_finished boolean) returns integer
language plpgsql set lock_timeout = '5s' as $$
declare
  removable constant bigint[] := array(
    select id from conveyor.jobs j
    where id = any (ids) and (state = any (states) and not conveyor.is_needed_by(parent_id)) is true
      and (not if_finished or on_child_failure is null or not exists (
        select from conveyor.jobs where id = any (conveyor.with_descendants(array[j.id])) and finished_at is null))
    order by id for update);
  changed integer;
begin
  with removed as (
    delete from conveyor.jobs
    where id = any (conveyor.with_descendants(removable)) and (state <> 'active') is true returning id)
  select count(*) into changed from removed where id in (select unnest(ids));
  return changed;
end $$;

-- Removes those of which nothing has started, themselves or below. One that a parent needs is
-- cancelled instead, so that the parent learns of it.
create function conveyor.purge_jobs(ids bigint[]) returns integer
language plpgsql set lock_timeout = '5s' as $$
declare
  states constant text[] := '{waiting,delayed,waiting-children}';
  unstarted constant bigint[] := array(
    select id from conveyor.jobs j
    where id = any (ids) and (state = any (states) and claim = 0) is true
      and (on_child_failure is null or not exists (
        select from conveyor.jobs where id = any (conveyor.with_descendants(array[j.id])) and claim > 0))
    order by id for update);
begin
  perform conveyor.remove_jobs(unstarted, states, false);
  perform conveyor.cancel_jobs(unstarted);
  return cardinality(unstarted);
end $$;
