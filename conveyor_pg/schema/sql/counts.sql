-- How much work there is, and how much there was. None of it shows a payload.

-- It counts from the indexes, whatever the planner believes, as most rows are finished jobs. A job
-- that is due counts as waiting even if no worker is there to promote it. An active job whose
-- worker has gone silent is counted once more, as 'abandoned'. One that has expired is not counted.
-- The estimates in `crowds` stand in for their jobs, which are not read.
create function conveyor.count_backlog(queue text, crowds conveyor.crowd[]) returns table (name text, state text, jobs bigint)
language plpgsql stable rows 10 set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return query
    select c.name, c.state, c.jobs from conveyor.crowds_in(crowds, queue) c
    union all
    select counted.* from conveyor.names_around(crowds, queue, 'waiting'), lateral (
      select j.name::text, 'waiting', count(*) from conveyor.jobs j
      where j.state = 'waiting' and queue_name = queue and j.name > above and j.name < below group by j.name) counted
    union all
    select counted.* from unnest('{delayed,active,failed}'::text[]) wanted, conveyor.names_around(crowds, queue, wanted), lateral (
      select j.name::text, wanted, count(*) from conveyor.jobs j
      where j.state = wanted and j.state <> 'waiting' and queue_name = queue and j.name > above and j.name < below
      group by j.name) counted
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

-- When the ungrouped job of this name that has waited longest became due. It reads each waiting one, or the
-- first `most`. The name of a delayed one is written as a range and sorted on, so that only the index by name fits.
create function conveyor.waiting_since(queue text, wanted text, most integer) returns timestamptz language plpgsql stable
set enable_seqscan = off set enable_sort = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return (
    select min(greatest(created_at, run_at)) from (
      (select created_at, run_at, expires_at from conveyor.jobs
       where queue_name = queue and state = 'waiting' and name = wanted and num_nonnulls(group_name) = 0
       order by priority, id limit most)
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

-- The schedules that are due to add a job. It runs as its owner, since an operator may not read schedules.
create function conveyor.find_due_schedules() returns table (queue text, job_name text, is_group_held boolean, due_at timestamptz)
language plpgsql stable rows 1 security definer set search_path = pg_catalog, pg_temp set jit = off as $$
begin
  return query
    select queue_name::text, job ->> 'name', conveyor.is_group_held(queue_name, job ->> 'name', job -> 'groups' ->> 0),
           next_run_at::timestamptz
    from conveyor.schedules s where next_run_at <= statement_timestamp() and conveyor.tick_adds_job(s);
end $$;

-- The work of each name. `runnable` is all that a worker would start, limits
-- apart, if there were one. So it includes what only a worker can make waiting: the jobs of a worker
-- that has died, those that have just been unblocked, and the schedules that are due. Under a pause,
-- of its name or of its group, all of that is `held` instead. An ordered job is held or delayed while
-- the head of its group is.
create function conveyor.sum_backlog(crowds conveyor.crowd[]) returns table (
  queue_name text, name text, paused boolean, runnable bigint, held bigint, delayed bigint, running bigint, failed bigint,
  oldest_runnable_age interval, abandoned bigint, due_schedules bigint
) language sql stable as $$
  with counted as (
    select queue_name collate "C", c.name collate "C", c.state, c.jobs, c.held, c.behind, c.since
    from conveyor.known_queues() q (queue_name), lateral (
      select *, 0 as held, 0 as behind, null::timestamptz as since from conveyor.count_backlog(queue_name, crowds)
      union all
      select job_name, null::text as state, 0, held, behind, since from conveyor.count_grouped_around(queue_name, crowds)) c
    union all
    select queue, job_name, case when is_due then 'waiting' else 'delayed' end, jobs,
           case when is_due and is_group_held then jobs end, 0, null::timestamptz as since
    from conveyor.count_unblocked()
    union all
    select queue, job_name, 'scheduled' as state, 1, is_group_held::integer, 0, case when is_group_held is not true then due_at end
    from conveyor.find_due_schedules()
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
  select queue_name, name, paused, case when paused then 0 else greatest(ready - held_by_group, 0) end as runnable,
         case when paused then ready else held_by_group end as held, greatest(delayed, 0), active - abandoned as running, failed,
         case when ready > held_by_group and not paused then
           greatest(statement_timestamp() - least(since, conveyor.waiting_since(queue_name, name, (
             select 1000 from conveyor.crowds_in(crowds, summed.queue_name) c where (c.name, c.state) = (summed.name, 'waiting')))), '0')
         end as oldest_runnable_age,
         abandoned, due_schedules
  from summed
$$;

create view conveyor.backlog as
  select queue_name collate "C", name collate "C", paused, runnable, held, delayed, running, failed, oldest_runnable_age,
         abandoned, due_schedules
  from conveyor.sum_backlog('{}');

-- The waiting and the active jobs of each target that may be paused.
create function conveyor.sum_paused(crowds conveyor.crowd[])
returns table (queue_name text, job_name text, held bigint, running bigint, is_estimate boolean) language sql stable as $$
  with paused_queues as materialized (
    select queue_name from conveyor.known_queues() q (queue_name)
    where exists (select from conveyor.held_names(q.queue_name)))
  select coalesce(queue_name, '__all__'), job_name, (sum(jobs) filter (where state = 'waiting'))::bigint,
         (sum(jobs) filter (where state = 'active'))::bigint,
         bool_or((queue_name, name, 'waiting') in (select c.queue_name, c.name, c.state from unnest(crowds) c where group_name is null))
  from paused_queues, conveyor.count_backlog(queue_name, crowds),
       unnest(conveyor.pausable_names(queue_name, name) || '__all__'::text) job_name
  group by job_name, rollup (queue_name)
$$;

create view conveyor.pause_status as
  with totals as materialized (select * from conveyor.sum_paused('{}'))
  select queue_name, job_name, p.hold, p.reason, p.paused_by, p.paused_at, p.expires_at,
         date_trunc('second', statement_timestamp() - p.paused_at) as age,
         coalesce(t.held, 0) as held, coalesce(t.running, 0) as running
  from conveyor.active_pauses p left join totals t using (queue_name, job_name);
