-- Ramps: a rate limit that rises after a resume. admission.sql enforces them.

create table conveyor.ramps (
  queue_name text collate "C",
  job_name   text collate "C",
  duration   conveyor.span not null,
  -- Null until a worker first finds these jobs unpaused, so that no ramp is spent on waiting.
  started_at timestamptz,
  group_name text collate "C" default '__all__',
  primary key (queue_name, group_name, job_name)
);
-- It is on an array, so that no lookup of one ramp can take it for the primary key.
create index ramps_by_name on conveyor.ramps ((array[queue_name, job_name]));
comment on table conveyor.ramps is 'conveyor-pg: private; read the view ramp_status';

-- The rate grows by the same factor every second, from at most one job a second to the standing
-- rate limit, or else to 10,000 a second. Then the ramp is gone.
create view conveyor.ramp_status as
  select queue_name, job_name, duration::interval, started_at,
         (select slowest * (fastest / slowest) ^ progress
          from (select coalesce(min(per_second), 10000) from (
                  select per_second from conveyor.limits_covering(r.queue_name, r.job_name)
                  union all
                  select per_second from conveyor.limit_of_group(r.queue_name, r.group_name) where r.group_name <> '__all__'
                ) rates) standing (fastest),
               least(1, fastest / 10) slowest) as per_second,
         group_name
  from conveyor.ramps r,
  coalesce(date_part('epoch', clock_timestamp() - started_at) / date_part('epoch', duration), 0) progress
  where progress < 1;

-- A new pause stops the ramps that it covers. A handler's pause ends by itself, with nobody to ask
-- for a ramp again, so after one of those they start over.
create function conveyor.stop_ramps(pause anyelement) returns void language plpgsql
set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
  its_group constant text := conveyor.group_of(pause);
  -- This is the reverse of covering_targets(), in a form that a plan made for this one pause can look up.
  covered constant tid[] := array(
    select ctid from conveyor.ramps
    where case when its_group = '__all__' and '__all__' not in (pause.queue_name, pause.job_name)
      then array[queue_name, job_name] = array[pause.queue_name, pause.job_name]
      else (pause.queue_name = '__all__' or queue_name = pause.queue_name)
       and (its_group = '__all__' or group_name = its_group)
       and (pause.job_name = '__all__' or job_name = pause.job_name) end
    for update skip locked);
begin
  if covered = '{}' then
    return;
  elsif pause.hold = 'handler' then
    update conveyor.ramps set started_at = null where ctid = any (covered);
  else
    delete from conveyor.ramps where ctid = any (covered);
  end if;
end $$;

create function conveyor.start_ramp(queue text, name text, length interval, wanted_group text default '__all__')
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  if length <= '0' then
    raise check_violation using message = 'a ramp must last longer than zero';
  end if;
  insert into conveyor.ramps (queue_name, job_name, duration, group_name)
  select q, name, length, wanted_group from unnest(conveyor.queues_of(queue)) q
  on conflict (queue_name, group_name, job_name) do update set duration = excluded.duration, started_at = null;
  perform conveyor.record('ramp', queue, name, 'over ' || date_part('epoch', length) || ' s',
                          nullif(wanted_group, '__all__'));
end $$;
revoke execute on function conveyor.start_ramp from public;

-- Every ramp of a name or a queue, and the first 100 of groups. A function keeps its plan, which takes
-- far longer to make than to run.
create function conveyor.list_ramps(queue text) returns setof conveyor.ramp_status language plpgsql stable
set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return query
    select * from conveyor.ramp_status where queue in (queue_name, '__all__') and group_name = '__all__'
    union all
    (select * from conveyor.ramp_status where queue in (queue_name, '__all__') and group_name <> '__all__'
     order by queue_name, group_name limit 100);
end $$;
