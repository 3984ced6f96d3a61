-- How much work there is, and how much there was. None of it shows a payload.

-- It counts from the indexes, whatever the planner believes, as most rows are finished jobs. A job
-- that is due counts as waiting even if no worker is there to promote it.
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
         (values ('waiting', 1), ('delayed', -1)) moved (state, sign);
end $$;

-- When the job of this name that has waited longest became due. It reads each waiting one.
create function conveyor.waiting_since(queue text, wanted text) returns timestamptz
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return least(
    (select min(greatest(created_at, run_at)) from conveyor.jobs
     where queue_name = queue and name = wanted and state = 'waiting'),
    (select min(greatest(created_at, run_at)) from conveyor.jobs
     where queue_name = queue and name = wanted and state = 'delayed' and run_at <= statement_timestamp()));
end $$;

-- Waiting, delayed, active and failed jobs by name. An autoscaler should read `runnable`, not `held`.
create view conveyor.backlog as
  with judged as (
    select queue_name collate "C", name collate "C", state, jobs,
           exists (select from conveyor.pauses_covering(q.queue_name, c.name)) as paused
    from conveyor.known_queues() q (queue_name), conveyor.count_backlog(q.queue_name) c),
  summed as (
    select queue_name, name, paused,
           coalesce(sum(jobs) filter (where state = 'waiting' and not paused), 0)::bigint as runnable,
           coalesce(sum(jobs) filter (where state = 'waiting' and paused), 0)::bigint as held,
           coalesce(sum(jobs) filter (where state = 'delayed'), 0)::bigint as delayed,
           coalesce(sum(jobs) filter (where state = 'active'), 0)::bigint as running,
           coalesce(sum(jobs) filter (where state = 'failed'), 0)::bigint as failed
    from judged group by queue_name, name, paused)
  select *, case when runnable > 0 then greatest(statement_timestamp() - conveyor.waiting_since(queue_name, name), '0')
            end as oldest_runnable_age
  from summed;

create view conveyor.pause_status as
  with paused_queues as materialized (
    select queue_name from conveyor.known_queues() q (queue_name)
    where exists (select from conveyor.held_names(q.queue_name))),
  totals as materialized (
    select coalesce(queue_name, '__all__') as queue_name, coalesce(name, '__all__') as job_name,
           (sum(jobs) filter (where state = 'waiting'))::bigint as held,
           (sum(jobs) filter (where state = 'active'))::bigint as running
    from paused_queues, conveyor.count_backlog(queue_name) group by cube (queue_name, name))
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
