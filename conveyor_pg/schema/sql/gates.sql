-- Gates: how many jobs a queue's limits and ramps allow to start now.

-- Only a claim writes here, so no console transaction can block one.
create table conveyor.buckets (
  queue_name text collate "C",
  job_name   text collate "C",
  tokens     float8 not null,
  counted_at timestamptz not null,
  group_name text collate "C" default '__all__',
  primary key (queue_name, group_name, job_name)
) with (fillfactor = 20);
comment on table conveyor.buckets is 'conveyor-pg: private; the state of each rate limit';

-- A gate is a job name, or '__all__', with how many of its jobs may start now.
create type conveyor.gate as (job_name text collate "C", allowance integer, tokens float8, refill float8);

-- The gates of those of the names that have a limit or a ramp. It reads nothing of any other name.
--
-- A rate of N a period is a bucket that holds 1 + 4% of N and refills at 96% of the rate. So no
-- window of one period ever sees more than N starts, and a worker that is a little late loses nothing.
create function conveyor.gates(queue text, names text[], moment timestamptz) returns conveyor.gate[]
language plpgsql as $$
begin
  return array(
    select (gated, greatest(0, least(floor(available), concurrency - running, 1000000)),
            available, 0.96 * pace)::conveyor.gate
    from unnest(names) gated,
    lateral (select max(concurrency), min(per_second), min(period)
             from ((select concurrency, per_second, period from conveyor.limits
                    where queue_name = queue and job_name >= gated and job_name <= gated order by job_name)
                   union all
                   select null, per_second, 1 from conveyor.ramp_status
                   where (queue_name, group_name, job_name) = (queue, '__all__', gated)) rules
             having count(*) > 0) rule (concurrency, pace, period),
    lateral (select case when concurrency is null then null
                         when gated = '__all__' then (select count(*) from conveyor.jobs
                                                      where state = 'active' and queue_name = queue)
                         else (select count(*) from conveyor.jobs
                               where state = 'active' and queue_name = queue and name = gated) end
            ) counted (running),
    lateral (select case when pace is not null then least(1 + 0.04 * pace * period, coalesce((
               select tokens + 0.96 * pace * greatest(0, date_part('epoch', moment - counted_at))
               from conveyor.buckets b where (b.queue_name, b.group_name, b.job_name) = (queue, '__all__', gated)), 1)) end offset 0
            ) bucket (available));
end $$;

-- Takes tokens for the jobs that start, given by their names. Returns the names that now have no
-- room, and the seconds until a rate that is used up allows more.
create function conveyor.charge_gates(
  queue text, gates conveyor.gate[], starting text[], moment timestamptz, out full_names text[], out wait float8
) language plpgsql as $$
begin
  with charged as (
    select job_name, max(allowance) as allowance, max(tokens) as tokens, max(refill) as refill, sum(starts) as spent
    from (select *, 0 as starts from unnest(gates)
          union all select name, null, null, null, 1 from unnest(starting) name
          union all select '__all__', null, null, null, cardinality(starting)) counted
    group by job_name
  ), saved as (
    insert into conveyor.buckets
    select queue, job_name, tokens - spent, moment from charged where spent > 0 and tokens is not null
    on conflict (queue_name, group_name, job_name) do update set tokens = excluded.tokens, counted_at = moment)
  -- It waits at least 10 ms, for a batch, and at most a second, as a ramp's rate may have risen by then.
  select array_agg(job_name) filter (where spent >= allowance and job_name <> '__all__'),
         min(least(1, greatest(0.01, (1 - tokens + spent) / refill))) filter (where tokens - spent < 1)
  into full_names, wait from charged;
end $$;
