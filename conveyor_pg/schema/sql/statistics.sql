-- Counts and run times that outlive the jobs. No job writes here: a chore counts what has finished since its
-- queue's mark, from jobs_by_state. What is deleted or retried before the chore has come to it is set aside for it.

-- The jobs of a queue that finished before `counted_until` are in job_statistics.
create table conveyor.statistics_marks (
  queue_name    text collate "C" primary key,
  counted_until timestamptz not null default '-infinity',
  due_at        timestamptz not null default '-infinity'
) with (fillfactor = 50);
comment on table conveyor.statistics_marks is 'conveyor-pg: private; how far the jobs of each queue have been counted';

-- The name '__all__' has a queue's totals, and the queue '__all__' has the totals of those.
create table conveyor.job_statistics (
  queue_name     text collate "C",
  name           text collate "C",
  length         interval,
  start          timestamptz,
  completed      bigint not null,
  failed         bigint not null,
  cancelled      bigint not null,
  sampled        bigint not null,  -- how many of those jobs the other columns come from
  waiting_change bigint not null,  -- the jobs that began to wait, less those that stopped
  run_times      jsonb,            -- histograms: see bin_of()
  waits          jsonb,
  primary key (queue_name, name, length, start)
) with (fillfactor = 80, vacuum_truncate = off);
create index statistics_by_time on conveyor.job_statistics (length, start);
comment on table conveyor.job_statistics is 'conveyor-pg: private; counts and run times by minute and by hour';

-- A sample of the jobs that were deleted or retried before they had been counted. Whoever does that only adds rows
-- here, and so waits for nobody. In any snapshot a job's ending is either here or in jobs, so it is counted once.
create table conveyor.uncounted_jobs (
  queue_name  text collate "C" not null,
  name        text collate "C" not null,
  state       text collate "C" not null,
  due_at      timestamptz,
  started_at  timestamptz,
  finished_at timestamptz not null,
  weight      bigint not null
) with (vacuum_truncate = off);
create index uncounted_by_time on conveyor.uncounted_jobs (queue_name, finished_at);
alter table conveyor.uncounted_jobs replica identity full;
comment on table conveyor.uncounted_jobs is 'conveyor-pg: private; endings that have left jobs before they were counted';

-- A job in a sample, which stands for `weight` jobs.
create type conveyor.sampled_job as (
  name text collate "C", state text collate "C", due_at timestamptz, started_at timestamptz, finished_at timestamptz,
  weight bigint
);

-- The lengths that are stored, how far back each is kept, and whether names have it as well as totals.
create function conveyor.resolutions() returns table (length interval, kept_from timestamptz, has_names boolean)
language sql stable as $$
  select length, date_bin(length, statement_timestamp() - kept, 'epoch'), has_names
  from (values (interval '15 s', interval '1 h', false), ('1 min', '48 h', true), ('1 h', '720 h', true)) r (length, kept, has_names)
$$;

-- A histogram is an object that gives the number of jobs in each bin. Bin 0 is a millisecond or less, and each
-- bin is a tenth longer than the one before, so any time is within 5% of its bin's.
create function conveyor.bin_of(length interval) returns integer language sql immutable
  return round(ln(greatest(1000 * date_part('epoch', length), 1)) / ln(1.1::float8));

create function conveyor.add_histograms(histograms jsonb[]) returns jsonb language plpgsql immutable as $$
begin
  histograms := array_remove(histograms, null);
  if cardinality(histograms) < 2 then
    return histograms[1];
  end if;
  return (select jsonb_object_agg(bin, jobs) from (
    select key collate "C", sum(value::bigint) from unnest(histograms) h, jsonb_each_text(h) group by 1) bins (bin, jobs));
end $$;

-- The time that this share of a histogram's jobs did not exceed.
create function conveyor.percentile(histogram jsonb, share numeric) returns interval language sql immutable strict as $$
  select interval '1 ms' * 1.1::float8 ^ min(bin)
  from (select key::integer, sum(value::bigint) over (order by key::integer), sum(value::bigint) over ()
        from jsonb_each_text(histogram)) bins (bin, so_far, total)
  where so_far >= share * total
$$;

-- Sums a sample into steps of time, as rows of job_statistics. A job's wait may lie in earlier steps than its end.
create function conveyor.tally(jobs conveyor.sampled_job[], step interval) returns table (
  name text, start timestamptz, completed bigint, failed bigint, cancelled bigint, sampled bigint, waiting_change bigint,
  run_times jsonb, waits jsonb
) language sql stable as $$
  with placed as materialized (
    select name, state, weight, date_bin(step, due_at, 'epoch') as came,
           date_bin(step, coalesce(started_at, finished_at), 'epoch') as went, date_bin(step, finished_at, 'epoch') as ended,
           case when state <> 'cancelled' then finished_at - started_at end as run_time, started_at - due_at as wait
    from unnest(jobs)
  ), entries (name, start, kind, bin, jobs, sampled) as (
    select name, ended, state, null::integer, sum(weight), count(*) from placed where ended is not null group by 1, 2, 3
    union all
    select name, ended, 'run', conveyor.bin_of(run_time), sum(weight), 0 from placed where run_time is not null group by 1, 2, 4
    union all
    select name, ended, 'wait', conveyor.bin_of(wait), sum(weight), 0 from placed where run_time is not null group by 1, 2, 4
    union all
    select name, came, 'change', null, sum(weight), 0 from placed where came < went is not false group by 1, 2
    union all
    select name, went, 'change', null, -sum(weight), 0 from placed where came < went group by 1, 2)
  select name, start, coalesce(sum(jobs) filter (where kind = 'completed'), 0)::bigint,
         coalesce(sum(jobs) filter (where kind = 'failed'), 0)::bigint,
         coalesce(sum(jobs) filter (where kind = 'cancelled'), 0)::bigint, sum(sampled)::bigint,
         coalesce(sum(jobs) filter (where kind = 'change'), 0)::bigint,
         jsonb_object_agg(bin, jobs) filter (where kind = 'run'), jsonb_object_agg(bin, jobs) filter (where kind = 'wait')
  from entries group by name, start
$$;

-- The jobs that ended in one state in a period, in no order. The name may be '__all__'.
create function conveyor.finished_between(queue text, wanted text, ending text, since timestamptz, until timestamptz)
returns table (name text, finished_at timestamptz, location tid) language sql stable as $$
  select known.name, found.*
  from (select conveyor.names_in_state(queue, ending) where wanted = '__all__'
        union all select wanted where wanted <> '__all__') known (name),
       lateral (select finished_at, location from conveyor.job_times j
                where state = ending and state <> 'waiting' and queue_name = queue and j.name = known.name
                  and finished_at >= since and finished_at < until offset 0) found
$$;

-- At most 100 of those jobs for each name and step, and any that were set aside. Their weights add up to the exact count.
create function conveyor.sample_finished(
  queue text, wanted text, ending text, since timestamptz, until timestamptz, step interval
) returns setof conveyor.sampled_job language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set plan_cache_mode = force_generic_plan set work_mem = '64MB' as $$
begin
  return query
    select j.*, picked.weight
    from (select array_agg(location) from conveyor.finished_between(queue, wanted, ending, since, until)
          group by name collate "C", date_bin(step, finished_at, 'epoch')) steps (locations),
         conveyor.pick_places(cardinality(locations), 100) picked,
         lateral (select name::text, state::text, due_at::timestamptz, started_at, finished_at from conveyor.job_times
                  where location = locations[place] offset 0) j
    union all
    select name::text, state::text, due_at, started_at, finished_at, weight from conveyor.uncounted_jobs
    where queue_name = queue and finished_at >= since and finished_at < until and state = ending and wanted in (name, '__all__');
end $$;

-- Only the chore calls this. Every queue writes the totals of all, so rows are locked in order.
create function conveyor.record_statistics(queue text, jobs conveyor.sampled_job[]) returns void language plpgsql strict
set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  with tallied as materialized (select * from conveyor.tally(jobs, '15 s')),
  summed as (
    select coalesce(t.name, '__all__') as name, length, date_bin(length, t.start, 'epoch') as start,
           sum(completed) as completed, sum(failed) as failed, sum(cancelled) as cancelled, sum(sampled) as sampled,
           sum(waiting_change) as waiting_change, conveyor.add_histograms(array_agg(run_times)) as run_times,
           conveyor.add_histograms(array_agg(waits)) as waits
    from tallied t, conveyor.resolutions() where t.start >= kept_from
    group by length, has_names, 3, rollup (t.name)
    having (has_names or t.name is null) and (sum(sampled) > 0 or sum(waiting_change) <> 0))
  insert into conveyor.job_statistics as s
  select owner, summed.* from summed, unnest(array[queue, '__all__']) owner where owner = queue or name = '__all__'
  order by owner = '__all__', name, length, start
  on conflict (queue_name, name, length, start) do update
  set completed = s.completed + excluded.completed, failed = s.failed + excluded.failed,
      cancelled = s.cancelled + excluded.cancelled, sampled = s.sampled + excluded.sampled,
      waiting_change = s.waiting_change + excluded.waiting_change,
      run_times = conveyor.add_histograms(array[s.run_times, excluded.run_times]),
      waits = conveyor.add_histograms(array[s.waits, excluded.waits]);
end $$;

create function conveyor.counted_until(queue text) returns timestamptz language plpgsql stable
set enable_seqscan = off set jit = off as $$
begin
  return coalesce((select counted_until from conveyor.statistics_marks where queue_name = queue), '-infinity');
end $$;

-- The caller has locked these jobs, and is about to delete or restart them. This keeps up to `most` of each name's
-- endings in each 15 seconds that is not yet counted, and returns how many. A mark always lies between two such steps.
create function conveyor.set_endings_aside(locations tid[], most integer) returns integer language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  kept integer;
begin
  insert into conveyor.uncounted_jobs
  select j.queue_name, j.name, j.state, j.due_at, j.started_at, j.finished_at, weight
  from (select array_agg(location) from conveyor.job_times
        where location = any (locations) and (state in ('completed', 'failed', 'cancelled') and isfinite(finished_at)) is true
        group by queue_name, name, state, date_bin('15 s', finished_at, 'epoch')
        having min(finished_at) >= greatest(conveyor.counted_until(queue_name),
                                            (select min(kept_from) from conveyor.resolutions()))) steps (in_step),
       conveyor.pick_places(cardinality(in_step), most),
       lateral (select * from conveyor.job_times where location = in_step[place] offset 0) j;
  get diagnostics kept = row_count;
  return kept;
end $$;

-- The chore. It stays `margin` behind the clock, since a job's end commits a little after its `finished_at`.
-- Returns whether there is more to do at once.
create function conveyor.count_finished_jobs(queue text, margin interval) returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
declare
  endings constant text[] := '{completed,failed,cancelled}';
  horizon constant timestamptz := date_bin('15 s', statement_timestamp() - margin, 'epoch');
  until timestamptz := horizon;
  since timestamptz;
  forgotten integer;
begin
  if exists (select from conveyor.statistics_marks
             where queue_name = queue and (counted_until >= horizon or due_at > statement_timestamp())) then
    return false;
  end if;
  if not pg_try_advisory_xact_lock(conveyor.statistics_lock_key(queue)) then
    return false;
  end if;
  since := conveyor.counted_until(queue);
  if since >= horizon then
    return false;
  end if;
  since := greatest(since, (select min(kept_from) from conveyor.resolutions()));
  -- After an upgrade there may be millions to count, so a call takes a stretch of time that has few enough.
  while until - since > '2 min' and exists (
    select from unnest(endings) ending, conveyor.finished_between(queue, '__all__', ending, since, until)
    union all
    select from conveyor.uncounted_jobs where queue_name = queue and finished_at >= since and finished_at < until offset 50000)
  loop
    until := date_bin('15 s', since + make_interval(secs => date_part('epoch', until - since) / 8), 'epoch');
  end loop;
  perform conveyor.record_statistics(queue, nullif(array(
    select job from unnest(endings) ending, conveyor.sample_finished(queue, '__all__', ending, since, until, (
      select coalesce(min(length), '1 h') from conveyor.resolutions() where kept_from < until)) job), '{}'));
  -- Any that have been set aside since that was read were then still in jobs.
  delete from conveyor.uncounted_jobs where queue_name = queue and finished_at < until;

  delete from conveyor.job_statistics where ctid = any (array(
    select old.ctid from conveyor.resolutions() r, lateral (
      select ctid from conveyor.job_statistics where length = r.length and start < kept_from
      order by start limit 5000 for update skip locked) old));
  get diagnostics forgotten = row_count;

  -- Each name costs a probe and a few rows however few jobs it has, so the chore rests in proportion to them.
  insert into conveyor.statistics_marks values (queue, until, case when until < horizon or forgotten >= 5000 then '-infinity'
    else statement_timestamp() + (select least(count(*), 10000) * interval '30 ms'
                                  from unnest(endings) ending, conveyor.names_in_state(queue, ending)) end)
  on conflict (queue_name) do update set counted_until = excluded.counted_until, due_at = excluded.due_at;
  return until < horizon;
end $$;
