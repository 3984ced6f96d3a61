-- Gates: how many jobs the limits and ramps of a queue, a name or a group allow to start now.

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

-- A gate is a job name and a group, either of which may be '__all__', with how many of its jobs may start now.
create type conveyor.gate as (
  job_name   text collate "C",
  allowance  integer,
  tokens     float8,  -- null if it has no rate
  refill     float8,  -- tokens a second
  group_name text collate "C",
  capacity   float8,
  counted_at timestamptz
);

-- `room` is what a limit on concurrency leaves, and `pace` is the rate. Either may be null.
--
-- A rate of N a period is a bucket that holds 1 + 4% of N and refills at 96% of the rate. So no
-- window of one period ever sees more than N starts, and a worker that is a little late loses nothing.
create function conveyor.gate_for(
  queue text, name text, wanted_group text, room bigint, pace float8, period float8, moment timestamptz
) returns setof conveyor.gate language sql stable as $$
  select name, greatest(0, least(floor(available), room, 1000000))::integer, available, 0.96 * pace, wanted_group,
         1 + 0.04 * pace * period, moment
  from (select case when pace is not null then least(1 + 0.04 * pace * period, coalesce((
          select tokens + 0.96 * pace * greatest(0, date_part('epoch', moment - counted_at)) from conveyor.buckets
          where (queue_name, group_name, job_name) = (queue, wanted_group, name)), 1)) end offset 0) bucket (available)
$$;

-- The gates of those of the names that have a limit or a ramp. It reads nothing of any other name.
create function conveyor.gates(queue text, names text[], moment timestamptz) returns conveyor.gate[]
language plpgsql as $$
begin
  if names = '{}' then
    return '{}';
  end if;
  return array(
    select gate from unnest(names) gated,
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
    conveyor.gate_for(queue, gated, '__all__', concurrency - running, pace, period, moment) gate);
end $$;

-- One gate for each of the groups, in their order, and then one for each ramp of a name within them. The
-- caller holds the groups' locks. A group that has used up a rate gets a check for when it has a token again.
create function conveyor.group_gates(queue text, groups text[], has_ramps boolean, moment timestamptz)
returns conveyor.gate[] language plpgsql as $$
declare
  gates conveyor.gate[] := array(
    select gate from unnest(groups) gated, conveyor.limit_of_group(queue, gated) rule,
    lateral (select case when has_ramps then (
               select per_second from conveyor.ramp_status
               where (queue_name, group_name, job_name) = (queue, gated, '__all__')) end,
             case when concurrency is not null then (select running from conveyor.count_running(queue, gated)) end
             offset 0) found (ramp, running),
    conveyor.gate_for(queue, '__all__', gated, concurrency - running, least(per_second, ramp),
                      least(period, case when ramp is not null then 1 end), moment) gate);
begin
  if has_ramps then
    gates := gates || array(
      select gate from unnest(groups) gated, lateral (
        select job_name, per_second from conveyor.ramp_status
        where (queue_name, group_name) = (queue, gated) and job_name <> '__all__' offset 0) ramp,
      conveyor.gate_for(queue, job_name, gated, null, per_second, 1, moment) gate);
  end if;
  perform conveyor.recheck_groups_at(
    queue, array_agg(group_name), array_agg(moment + make_interval(secs => greatest(0.01, (1 - tokens) / refill))))
  from unnest(gates) where tokens < 1 having count(*) > 0;
  return gates;
end $$;

-- Takes tokens for the jobs that start at `moment`, given by their names and groups. Returns the names that
-- now have no room, and the seconds until a rate of a name or of the queue allows more.
create function conveyor.charge_gates(
  queue text, gates conveyor.gate[], names text[], groups text[], moment timestamptz, out full_names text[], out wait float8
) language plpgsql as $$
begin
  with charged as (
    select job_name, group_name, max(allowance) as allowance, max(tokens) as tokens, max(refill) as refill,
           max(offered) as offered, sum(starts) as spent
    from (select job_name, group_name, allowance, refill, 0 as starts, tokens as offered,
                 least(capacity, tokens + refill * date_part('epoch', moment - counted_at)) as tokens from unnest(gates)
          union all select name, '__all__', null, null, 1, null, null from unnest(names) name
          union all select '__all__', '__all__', null, null, cardinality(names), null, null
          union all select unnest(array[name, '__all__']), its_group, null, null, 1, null, null
                    from unnest(names, groups) starting (name, its_group) where groups is not null) counted
    group by job_name, group_name
  ), saved as (
    insert into conveyor.buckets (queue_name, job_name, group_name, tokens, counted_at)
    select queue, job_name, group_name, tokens - spent, moment from charged where spent > 0 and tokens is not null
    on conflict (queue_name, group_name, job_name) do update set tokens = excluded.tokens, counted_at = moment)
  -- It waits at least 10 ms, for a batch, and at most a second, as a ramp's rate may have risen by then.
  -- A rate that has gained a token since the jobs were chosen has still kept some of them back.
  select array_agg(job_name) filter (where spent >= allowance and job_name <> '__all__'),
         min(least(1, greatest(0.01, (1 - tokens + spent) / refill))) filter (where offered - spent < 1)
  into full_names, wait from charged where group_name = '__all__';
end $$;
