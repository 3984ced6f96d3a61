-- How much work there is, and how much there was. None of it shows a payload.

-- It counts from the indexes, whatever the planner believes, as most rows are finished jobs. A job
-- that is due counts as waiting even if no worker is there to promote it. An active job whose
-- worker has gone silent is counted once more, as 'abandoned'. One that has expired is not counted.
create function conveyor.count_backlog(queue text) returns table (name text, state text, jobs bigint)
language plpgsql stable rows 10 set enable_seqscan = off set jit = off as $$
begin
  return query
    select j.name::text, 'waiting', count(*) from conveyor.jobs j
    where j.state = 'waiting' and queue_name = queue group by j.name
    union all
    select j.name::text, j.state::text, count(*) from conveyor.jobs j
    where j.state in ('delayed', 'active', 'failed') and queue_name = queue group by j.state, j.name
    union all
    select due.name::text, moved.state, moved.sign * due.jobs
    from (select j.name, count(*) as jobs from conveyor.jobs j
          where j.state = 'delayed' and queue_name = queue and run_at <= statement_timestamp() group by 1) due,
         (values ('waiting', 1), ('delayed', -1)) moved (state, sign)
    union all
    select j.name::text, case when j.state = 'waiting' or run_at <= statement_timestamp() then 'waiting' else 'delayed' end, -count(*)
    from conveyor.jobs j
    where (j.state = 'waiting' or j.state = 'delayed') and queue_name = queue and expires_at <= statement_timestamp()
      and (select due from conveyor.count_due_expiries(queue, 1)) > 0
    group by 1, 2
    union all
    select claimed.name::text, 'abandoned', claimed.jobs
    from (select j.name, worker_id, count(*) as jobs from conveyor.jobs j
          where j.state = 'active' and queue_name = queue group by 1, 2 offset 0) claimed
    where conveyor.is_silent(worker_id);
end $$;

-- When the ungrouped job of this name that has waited longest became due. It reads each waiting one. The
-- name of a delayed one is written as a range and sorted on, so that only the index by name fits.
create function conveyor.waiting_since(queue text, wanted text) returns timestamptz language plpgsql stable
set enable_seqscan = off set enable_sort = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return (
    select min(greatest(created_at, run_at)) from (
      (select created_at, run_at, expires_at from conveyor.jobs
       where queue_name = queue and state = 'waiting' and name = wanted and num_nonnulls(group_name) = 0
       order by priority, id offset 0)
      union all
      (select created_at, run_at, expires_at from conveyor.jobs
       where queue_name = queue and state = 'delayed' and name >= wanted and name <= wanted
         and run_at <= statement_timestamp() and group_name is null
       order by name, run_at offset 0)) due
    where not conveyor.is_expired('waiting', expires_at));
end $$;

-- The jobs whose children, or the job ahead with their key, have finished since a worker last looked.
-- See flows.sql. It runs as its owner, since an operator may read neither keys nor flow_checks.
create function conveyor.count_unblocked()
returns table (queue text, job_name text, is_due boolean, is_group_held boolean, jobs bigint)
language plpgsql stable rows 1 security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return query
    with checks as materialized (select * from conveyor.flow_checks order by parent_id)
    select queue_name::text, name::text, run_at <= statement_timestamp(),
           conveyor.is_group_held(queue_name, name, group_name), count(*)
    from conveyor.jobs j
    where id = any (array(
        select parent_id from checks
        union
        select conveyor.next_in_line(queue_name, dedup_key, keys.job_name, group_name)
        from (select distinct queue_name, dedup_key, c.job_name, group_name from checks c where dedup_key is not null) keys))
      and case when state <> 'waiting-children' or conveyor.is_expired(state, expires_at) then false
               when dedup_key is not null then conveyor.job_ahead(j) is null
               else not conveyor.must_wait_for_children(id, on_child_failure) end
    group by 1, 2, 3, 4;
end $$;

-- The work of each name. `runnable` is all that a worker would start, limits
-- apart, if there were one. So it includes what only a worker can make waiting: the jobs of a worker
-- that has died, those that have just been unblocked, and the schedules that are due. Under a pause,
-- of its name or of its group, all of that is `held` instead. An ordered job is held or delayed while
-- the head of its group is.
create view conveyor.backlog as
  with counted as (
    select queue_name collate "C", c.name collate "C", c.state, c.jobs, c.held, c.behind, c.since
    from conveyor.known_queues() q (queue_name), lateral (
      select *, 0 as held, 0 as behind, null::timestamptz as since from conveyor.count_backlog(queue_name)
      union all
      select job_name, null::text as state, 0, held, behind, since from conveyor.count_grouped(queue_name)) c
    union all
    select queue, job_name, case when is_due then 'waiting' else 'delayed' end, jobs,
           case when is_due and is_group_held then jobs end, 0, null::timestamptz as since
    from conveyor.count_unblocked()
    union all
    select queue_name, (job ->> 'name') collate "C", 'scheduled' as state, 1, is_group_held::integer, 0,
           case when is_group_held is not true then next_run_at end
    from conveyor.schedules s, conveyor.is_group_held(queue_name, job ->> 'name', job -> 'groups' ->> 0)
    where next_run_at <= statement_timestamp() and conveyor.tick_adds_job(s)
  ), summed as (
    select queue_name, name, conveyor.is_held(queue_name, name) as paused,
           (coalesce(sum(jobs) filter (where state in ('waiting', 'abandoned', 'scheduled')), 0) - sum(behind))::bigint as ready,
           coalesce(sum(held), 0)::bigint as held_by_group,
           (coalesce(sum(jobs) filter (where state = 'delayed'), 0) + sum(behind))::bigint as delayed,
           coalesce(sum(jobs) filter (where state = 'active'), 0)::bigint as active,
           coalesce(sum(jobs) filter (where state = 'failed'), 0)::bigint as failed,
           coalesce(sum(jobs) filter (where state = 'abandoned'), 0)::bigint as abandoned,
           count(*) filter (where state = 'scheduled') as due_schedules, min(since) as since
    from counted group by queue_name, name)
  select queue_name, name, paused, case when paused then 0 else ready - held_by_group end as runnable,
         case when paused then ready else held_by_group end as held, delayed, active - abandoned as running, failed,
         case when ready > held_by_group and not paused then
           greatest(statement_timestamp() - least(since, conveyor.waiting_since(queue_name, name)), '0')
         end as oldest_runnable_age,
         abandoned, due_schedules
  from summed;

create view conveyor.pause_status as
  with paused_queues as materialized (
    select queue_name from conveyor.known_queues() q (queue_name)
    where exists (select from conveyor.held_names(q.queue_name))),
  totals as materialized (
    select coalesce(queue_name, '__all__') as queue_name, job_name,
           (sum(jobs) filter (where state = 'waiting'))::bigint as held,
           (sum(jobs) filter (where state = 'active'))::bigint as running
    from paused_queues, conveyor.count_backlog(queue_name),
         unnest(conveyor.pausable_names(queue_name, name) || '__all__'::text) job_name
    group by job_name, rollup (queue_name))
  select queue_name, job_name, p.hold, p.reason, p.paused_by, p.paused_at, p.expires_at,
         date_trunc('second', statement_timestamp() - p.paused_at) as age,
         coalesce(t.held, 0) as held, coalesce(t.running, 0) as running
  from conveyor.active_pauses p left join totals t using (queue_name, job_name);

-- Works out past activity from the jobs that are still stored. Time after `since` is cut into steps.
-- A row counts the jobs that began to wait in one step, stopped waiting in another, and finished in a
-- third. Only a job's latest wait is known.
create function conveyor.count_activity(queue text, job_name text, since timestamptz, step interval)
returns table (came timestamptz, went timestamptz, finished timestamptz, outcome text, jobs bigint)
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
  queues constant text[] := case queue when '__all__' then array(select conveyor.known_queues()) else array[queue] end;
begin
  return query
    select date_bin(step, greatest(created_at, run_at, since), since), null::timestamptz, null::timestamptz,
           null::text, count(*)
    from conveyor.jobs
    where queue_name = any (queues) and (job_name = '__all__' or name = job_name)
      and (state = 'waiting' or state = 'delayed' and run_at <= statement_timestamp())
    group by 1
    union all
    select date_bin(step, greatest(created_at, run_at, since), since),
           date_bin(step, greatest(started_at, since), since), null, null, count(*)
    from conveyor.jobs
    where state = 'active' and queue_name = any (queues) and (job_name = '__all__' or name = job_name)
    group by 1, 2
    union all
    select counted.*
    from unnest(queues) q, unnest('{completed,failed,cancelled}'::text[]) ending,
         conveyor.names_in_state(q, ending) known (name), lateral (
      select date_bin(step, greatest(created_at, run_at, since), since),
             date_bin(step, greatest(case when started_at >= run_at then started_at else finished_at end, since), since),
             date_bin(step, finished_at, since), ending, count(*)
      from conveyor.jobs j
      where state = ending and state <> 'waiting' and queue_name = q and j.name = known.name and finished_at >= since
      group by 1, 2, 3) counted
    where job_name in (known.name, '__all__');
end $$;
