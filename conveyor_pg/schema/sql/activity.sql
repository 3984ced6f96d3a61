-- Reading the statistics. Each reader adds the jobs that are not yet counted, in the same snapshot.

-- The queues of a target, each with the time from which its finished jobs are not yet counted.
create function conveyor.uncounted_from(queue text, since timestamptz) returns table (queue_name text, start timestamptz)
language sql stable as $$
  select q, greatest(since, conveyor.counted_until(q))
  from unnest(case queue when '__all__' then array(select conveyor.known_queues() union select queue_name from conveyor.uncounted_jobs)
                         else array[queue] end) q
$$;

-- A target's jobs that are due or running, or that have finished since `since` and are not yet counted. Those
-- that are due or running are merged by step. Unless `is_exact`, a state with very many is sampled by page.
create function conveyor.sample_uncounted(queue text, wanted text, since timestamptz, step interval, is_exact boolean)
returns table (job conveyor.sampled_job, is_estimate boolean) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
  queues text[] collate "C";  -- in order, so that width_bucket() finds a queue's place in `starts`
  starts timestamptz[];
  until constant timestamptz := date_bin(step, statement_timestamp(), 'epoch') + step;
  crowded text[] := '{}';
  crowd record;
begin
  select array_agg(queue_name order by queue_name collate "C"), array_agg(start order by queue_name collate "C")
  into queues, starts from conveyor.uncounted_from(queue, since);
  for crowd in
    select j.state, min(s.weight) as weight, array_agg(j.location) as locations
    from conveyor.sample_pages() s, lateral (select (s.job).*) j
    where not is_exact and queue in (j.queue_name, '__all__') and wanted in (j.name, '__all__')
      and (j.state = 'waiting' or j.finished_at >= starts[width_bucket(j.queue_name::text, queues)] and j.finished_at < until)
    group by 1 having sum(s.weight) >= conveyor.least_crowd() and conveyor.is_evidence(count(*), count(distinct page))
  loop
    crowded := crowded || crowd.state::text;
    return query
      select ('', j.state, j.due_at, j.started_at, j.finished_at, crowd.weight * picked.weight)::conveyor.sampled_job, true
      from conveyor.pick_places(cardinality(crowd.locations), 4000) picked,
           lateral (select state, due_at, case when state <> 'waiting' then started_at end as started_at, finished_at
                    from conveyor.job_times where location = crowd.locations[place] offset 0) j;
  end loop;
  return query
    select ('', 'waiting', came, went, null, count(*))::conveyor.sampled_job, false
    from (select due_at, null::timestamptz as started_at, name from conveyor.job_times
          where state = 'waiting' and queue_name = any (queues) and 'waiting' <> all (crowded)
          union all
          select due_at, null, name from conveyor.job_times
          where state = 'delayed' and queue_name = any (queues) and run_at <= statement_timestamp()
          union all
          select due_at, coalesce(started_at, due_at), name from conveyor.job_times
          where state = 'active' and queue_name = any (queues)) unfinished,
         lateral (select date_bin(step, greatest(due_at, since), 'epoch'), date_bin(step, started_at, 'epoch')) steps (came, went)
    where wanted = '__all__' or name = wanted group by came, went
    union all
    select ('', j.state, j.due_at, j.started_at, j.finished_at, j.weight)::conveyor.sampled_job, false
    from unnest('{completed,failed,cancelled}'::text[]) ending, unnest(queues, starts) q (queue_name, start),
         conveyor.sample_finished(q.queue_name, wanted, ending, q.start, until, step) j
    where ending <> all (crowded);
end $$;

-- The last `points` steps, on a fixed grid. `step` is a multiple of `resolution`. How many jobs waited at the
-- end of a step is the number that wait now, less every change since.
create function conveyor.get_activity(
  queue text, wanted text, resolution interval, step interval, points integer, is_exact boolean
) returns table (
  start timestamptz, completed bigint, failed bigint, waiting bigint, run_median interval, run_p95 interval, estimated text[]
) language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
  since constant timestamptz := date_bin(step, statement_timestamp(), 'epoch') - (points - 1) * step;
begin
  return query
    with uncounted as materialized (
      select (job).*, job, is_estimate from conveyor.sample_uncounted(queue, wanted, since, step, is_exact)
    ), owners (queue_name) as (
      select queue where queue <> '__all__' or wanted = '__all__'
      union all
      select distinct queue_name from conveyor.job_statistics
      where queue = '__all__' and wanted <> '__all__' and (name, length) = (wanted, resolution) and start >= since
    ), parts as (
      select start, completed, failed, cancelled, sampled, waiting_change, run_times
      from conveyor.tally(array(select job from uncounted), step) where start >= since
      union all
      select stored.* from owners, lateral (
        select date_bin(step, start, 'epoch'), completed, failed, cancelled, sampled, waiting_change, run_times
        from conveyor.job_statistics
        where (queue_name, name, length) = (owners.queue_name, wanted, resolution) and start >= since offset 0) stored
      union all
      select since + n * step, 0, 0, 0, 0, 0, null from generate_series(0, points - 1) n
    ), steps as materialized (
      select start, sum(completed)::bigint as completed, sum(failed)::bigint as failed,
             sum(sum(waiting_change)) over later as later_change,
             bool_or(sum(sampled) < sum(completed + failed + cancelled)) over later as is_later_sampled,
             conveyor.add_histograms(array_agg(run_times)) as run_times
      from parts group by start window later as (order by start desc rows between unbounded preceding and 1 preceding)
    ), guesses as materialized (
      select distinct state, date_bin(step, finished_at, 'epoch') as start from uncounted where is_estimate)
    select start, completed, failed,
           greatest(0, (select coalesce(sum(weight), 0) from uncounted where coalesce(started_at, finished_at) is null)
                       - coalesce(later_change, 0))::bigint,
           conveyor.percentile(run_times, 0.5), conveyor.percentile(run_times, 0.95),
           array(select state from guesses g where g.start = steps.start and state <> 'cancelled'
                 union select 'waiting' where is_later_sampled or 'waiting' in (select state from guesses) order by 1)
    from steps order by start limit points;
end $$;

-- Run times and waits since a time on the grid of `resolution`, for the `most` names that finished most jobs.
create function conveyor.get_run_times(queue text, wanted text, resolution interval, since timestamptz, most integer)
returns table (
  queue_name text, name text, completed bigint, failed bigint, run_median interval, run_p95 interval,
  wait_median interval, wait_p95 interval, is_sampled boolean, total_names bigint
) language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan
set work_mem = '64MB' as $$
#variable_conflict use_column
begin
  return query
    with parts as (
      select queue_name, name, completed, failed, cancelled, sampled, run_times, waits from conveyor.job_statistics
      where length = resolution and start >= since and name <> '__all__'
        and (queue = '__all__' or queue_name = queue) and (wanted = '__all__' or name = wanted)
      union all
      select u.queue_name, name, completed, failed, cancelled, sampled, run_times, waits
      from conveyor.uncounted_from(queue, since) u, conveyor.tally(array(
        select job from unnest('{completed,failed}'::text[]) ending,
          conveyor.sample_finished(u.queue_name, wanted, ending, u.start, statement_timestamp(), resolution) job), resolution)
    ), busiest as (
      select queue_name, name, sum(completed)::bigint as completed, sum(failed)::bigint as failed,
             array_agg(run_times) as run_times, array_agg(waits) as waits,
             sum(sampled) < sum(completed + failed + cancelled) as is_sampled, count(*) over () as total_names
      from parts group by 1, 2 having sum(completed + failed) > 0 order by sum(completed + failed) desc, 1, 2 limit most)
    select queue_name, name, completed, failed, conveyor.percentile(ran, 0.5), conveyor.percentile(ran, 0.95),
           conveyor.percentile(waited, 0.5), conveyor.percentile(waited, 0.95), is_sampled, total_names
    from busiest, conveyor.add_histograms(run_times) ran, conveyor.add_histograms(waits) waited
    order by completed + failed desc, 1, 2;
end $$;

-- Works out activity from the jobs that are still stored, for steps that are finer than the statistics.
-- A row counts the jobs that began to wait in one step after `since`, stopped waiting in another, and finished
-- in a third. Only a job's latest wait is known.
create function conveyor.count_activity(queue text, job_name text, since timestamptz, step interval)
returns table (came timestamptz, went timestamptz, finished timestamptz, outcome text, jobs bigint)
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
  queues constant text[] := conveyor.queues_of(queue);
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
