-- How much work each group has, and what holds it. None of it reads a completed job or shows a payload.

-- The failed ordered job that a pause of a group stands for, if it is such a pause.
create function conveyor.failed_job_of(hold text, paused_by text) returns bigint language sql immutable
  return case when conveyor.is_order_hold(paused_by, hold) and length(hold) <= 22 then substr(hold, 5)::bigint end;

create function conveyor.is_group_held(queue text, name text, wanted text) returns boolean language plpgsql stable strict
set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return exists (select from conveyor.group_pauses_covering(queue, name, wanted));
end $$;

-- Whether a queue has a grouped job that is unfinished or failed. It spares other queues the counts below.
create function conveyor.has_groups(queue text) returns boolean language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return exists (select from conveyor.grouped_jobs
                 where queue_name = queue and stage in ('active', 'delayed', 'failed', 'ordered', 'waiting'));
end $$;

-- Each grouped job that is unfinished or failed, with how it is counted. `own` is what it would be with
-- no pause and no job ahead. An ordered job cannot start before its group's head, so it is held while
-- the head is held, and delayed while the head waits for a time or for children.
--
-- Callers turn nested loops off, so that the pauses are read once, whatever the statistics say.
create function conveyor.group_standings(queue text)
returns table (group_name text, name text, own text, standing text, due_at timestamptz) language sql stable as $$
  with jobs as not materialized (
    select *, case when state = 'active' then case when conveyor.is_silent(worker_id) then 'waiting' else 'running' end
                   when state = 'delayed' and run_at <= statement_timestamp() then 'waiting' else state end as own
    from conveyor.grouped_jobs where queue_name = queue and not conveyor.is_expired(state, expires_at)
  ), lined_up as (
    select group_name, name, own, greatest(created_at, run_at) as due_at, null as head_name, null as head_own
    from jobs where stage in ('active', 'delayed', 'failed', 'waiting')
    union all
    select group_name, name, own, greatest(created_at, run_at), first_value(name) over line, first_value(own) over line
    from jobs where stage = 'ordered' window line as (partition by group_name order by lane, rank, id rows unbounded preceding)
  ), paused as (
    select group_name, array_agg(job_name) || array_agg(alias) as names from conveyor.paused_groups
    left join (select job_name, alias from conveyor.job_aliases where queue_name = queue) aliases using (job_name)
    where queue_name in (queue, '__all__') and (expires_at is null or expires_at > statement_timestamp())
    group by group_name
  ), held (name) as materialized (select conveyor.held_names(queue))
  select group_name, name::text, own, case
    when own <> 'waiting' then own
    when (select '__all__' in (table held)) or name in (table held)
         or '__all__' = any (names) or name = any (names) then 'held'
    when head_own is null or head_own = 'running' then own
    when head_name in (table held) or head_name = any (names) then 'held'
    when head_own <> 'waiting' then 'delayed'
    else own end, due_at
  from lined_up left join paused using (group_name)
$$;

-- What groups change in a queue's backlog: of each name's due jobs, those that are held and those
-- that wait behind a delayed head, and when the oldest of the rest became due.
create function conveyor.count_grouped(queue text) returns table (job_name text, held bigint, behind bigint, since timestamptz)
language plpgsql stable rows 1
set enable_seqscan = off set enable_nestloop = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  if conveyor.has_groups(queue) then
    return query
      select name, count(*) filter (where standing = 'held'), count(*) filter (where standing = 'delayed'),
             min(due_at) filter (where standing = 'waiting')
      from (select * from conveyor.group_standings(queue) offset 0) jobs where own = 'waiting' group by name;
  end if;
end $$;

-- The busiest groups of a queue, by their unfinished jobs. `total_groups` counts those left out too.
-- With `containing`, it counts only those whose names have that text in any letter case, an exact match first.
create function conveyor.get_groups(queue_name text, most integer default 50, containing text default '') returns table (
  group_name text, waiting bigint, held bigint, delayed bigint, running bigint, failed bigint, paused boolean,
  concurrency integer, rate text, failed_job_id bigint, total_groups bigint
) language plpgsql stable rows 50 set enable_seqscan = off set enable_nestloop = off set jit = off
set plan_cache_mode = force_generic_plan set work_mem = '64MB' as $$
#variable_conflict use_column
declare
  queue constant text := queue_name;
begin
  if (most >= 0) is not true then
    raise check_violation using message = 'the number of groups to list must be 0 or more';
  elsif conveyor.has_groups(queue) then
    return query
      with counted as materialized (
        select group_name, count(*) filter (where standing <> 'failed') as unfinished,
               count(*) filter (where standing = 'waiting') as waiting, count(*) filter (where standing = 'held') as held,
               count(*) filter (where standing = 'delayed') as delayed, count(*) filter (where standing = 'running') as running,
               count(*) filter (where standing = 'failed') as failed
        from (select * from conveyor.group_standings(queue)
              where containing = '' or strpos(lower(group_name collate "default"), lower(containing)) > 0 offset 0) jobs
        where standing <> 'waiting-children' group by group_name)
      select group_name, waiting, held, delayed, running, failed,
             (select count(*) > 0 from conveyor.group_pause_status p
              where p.group_name = busiest.group_name and (p.queue_name in (queue, '__all__')) is true),
             (select concurrency::integer from conveyor.limit_of_group(queue, group_name)),
             (select rate from conveyor.limit_of_group(queue, group_name)),
             (select min(conveyor.failed_job_of(hold, paused_by))
              from conveyor.group_pauses_covering(queue, '__all__', group_name)),
             (select count(*) from counted)
      from (select * from counted
            order by group_name <> containing, unfinished desc, failed desc, group_name limit most) busiest
      order by group_name <> containing, unfinished desc, failed desc, group_name;
  end if;
end $$;

-- The jobs of one group that a pause covers: those that are due, or else those that are active.
create function conveyor.count_covered(queue text, job_name text, wanted text, is_active boolean) returns bigint
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return (
    select sum(case when is_active and each_stage = 'ordered' then (
      select count(*) from conveyor.ordered_head(each_queue, wanted)
      where state = 'active' and conveyor.name_covers(job_name, each_queue, name)
    ) else (
      select count(*) from conveyor.grouped_jobs
      where (queue_name, stage, group_name) = (each_queue, each_stage, wanted)
        and (conveyor.name_covers(job_name, each_queue, name) and not conveyor.is_expired(state, expires_at)
             and (is_active or state = 'waiting' or state = 'delayed' and run_at <= statement_timestamp())) is true) end)
    from unnest(conveyor.queues_of(queue)) each_queue,
         unnest(case when is_active then '{active,ordered}' else '{waiting,delayed,ordered}' end::text[]) each_stage);
end $$;

-- As pause_status, for the pauses of groups. Only the rows that are returned are counted.
create view conveyor.group_pause_status as
  select queue_name, job_name, group_name, hold, reason, paused_by, paused_at, expires_at,
         date_trunc('second', statement_timestamp() - paused_at) as age,
         conveyor.count_covered(queue_name, job_name, group_name, false) as held,
         conveyor.count_covered(queue_name, job_name, group_name, true) as running,
         conveyor.failed_job_of(hold, paused_by) as failed_job_id
  from conveyor.paused_groups where expires_at is null or expires_at > statement_timestamp();

-- How many groups of each queue have a pause, and a failed ordered job's; and how many rows there are
-- of each kind that `status` lists only in part.
create function conveyor.count_group_totals()
returns table (queue text, paused bigint, held_by_failure bigint, pauses bigint, limits bigint, ramps bigint)
language plpgsql stable rows 10 set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return query
    select queue_name::text, sum(c.paused)::bigint, sum(c.failed)::bigint, sum(c.pauses)::bigint,
           sum(c.limits)::bigint, sum(c.ramps)::bigint
    from (
      select queue_name, count(distinct group_name), count(distinct group_name) filter (where failed_job_id is not null),
             count(*), 0, 0
      from conveyor.group_pause_status group by 1
      union all
      select queue_name, 0, 0, 0, count(*), 0 from conveyor.group_limits group by 1
      union all
      select queue_name, 0, 0, 0, 0, count(*) from conveyor.ramp_status where group_name <> '__all__' group by 1
    ) c (queue_name, paused, failed, pauses, limits, ramps) group by 1;
end $$;
