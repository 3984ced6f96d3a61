-- Demand: the one figure to scale a queue's workers on. It is 0 only if the queue needs no worker.
--
-- It is polled every few seconds, so each scan stops once it has enough jobs, or has passed over too many
-- that cannot start. Whatever it passes over is something that a worker would clear away, such as expired
-- jobs or the tickets of paused groups. So a scan that gives up asks for one worker, and the next sees further.

create function conveyor.most_passed_over() returns integer language sql immutable return 1000;

-- How many more jobs the limit and the ramp of a name, a group or both let start. Either may be '__all__'.
-- A rate counts for what it allows within a second, as workers that keep up leave its bucket empty.
create function conveyor.headroom(queue text, wanted_name text, wanted_group text) returns integer
language plpgsql stable as $$
declare
  room bigint;
  pace float8;
  span float8;
begin
  if wanted_group = '__all__' then
    select concurrency, per_second, period into room, pace, span
    from conveyor.limits where (queue_name, job_name) = (queue, wanted_name);
    if room is not null and wanted_name = '__all__' then
      room := room - (select count(*) from conveyor.jobs where state = 'active' and queue_name = queue);
    elsif room is not null then
      room := room - (select count(*) from conveyor.jobs where state = 'active' and queue_name = queue and name = wanted_name);
    end if;
  elsif wanted_name = '__all__' then
    select concurrency, per_second, period into room, pace, span from conveyor.limit_of_group(queue, wanted_group);
    if room is not null then
      room := room - (select running from conveyor.count_running(queue, wanted_group));
    end if;
  end if;
  if exists (select from conveyor.ramps where (queue_name, group_name, job_name) = (queue, wanted_group, wanted_name)) then
    select least(pace, min(per_second)), case when count(*) > 0 then least(span, 1) else span end into pace, span
    from conveyor.ramp_status where (queue_name, group_name, job_name) = (queue, wanted_group, wanted_name);
  end if;
  if pace is not null then
    select least(room, greatest(allowance, least(floor(tokens + refill), ceil(refill)))) into room
    from conveyor.gate_for(queue, wanted_name, wanted_group, null, pace, span, statement_timestamp());
  end if;
  return greatest(0, least(room, 1000000000));
end $$;

-- How many of a group's jobs of one name its pauses, its limit and its ramps let start.
create function conveyor.room_in_lane(queue text, name text, wanted_group text, has_group_gates boolean) returns integer
language plpgsql stable as $$
begin
  return case when exists (select from conveyor.group_pauses_covering(queue, name, wanted_group)) then 0
              when has_group_gates then least(conveyor.headroom(queue, '__all__', wanted_group),
                                              conveyor.headroom(queue, name, wanted_group))
              else 1000000000 end;
end $$;

-- Whether a job's group, if it has one, would let it start. A job that is yet to be added has no id.
create function conveyor.group_lets_start(
  queue text, name text, wanted_group text, is_ordered boolean, job_id bigint, has_group_gates boolean
) returns boolean language plpgsql stable as $$
begin
  if wanted_group is null then
    return true;
  end if;
  return conveyor.room_in_lane(queue, name, wanted_group, has_group_gates) > 0 and not (
    is_ordered and exists (select from conveyor.ordered_head(queue, wanted_group) where id is distinct from job_id));
end $$;

-- The functions below list jobs that could start, were it not for each other. A row with no id says that a
-- scan gave up.

create function conveyor.offers_of_lane(queue text, wanted_name text, wanted_group text, most integer, has_group_gates boolean)
returns setof bigint language plpgsql stable as $$
declare
  room constant integer := least(most, conveyor.room_in_lane(queue, wanted_name, wanted_group, has_group_gates));
  reach constant integer := room + conveyor.most_passed_over();
begin
  if room > 0 then
    return query
      select id from conveyor.ordered_head(queue, wanted_group)
      where (state, name) = ('waiting', wanted_name) and not conveyor.is_expired(state, expires_at)
      union all
      (select case when is_live then id end from (
         select id, not conveyor.is_expired(state, expires_at) as is_live, row_number() over (rows unbounded preceding) as nth
         from (select id, state, expires_at from conveyor.grouped_jobs
               where (queue_name, stage, group_name, lane) = (queue, 'waiting', wanted_group, wanted_name)
               order by rank, id limit reach) first) judged
       where is_live or nth = reach limit room);
  end if;
end $$;

-- A name's jobs that are waiting with no group, that are delayed and due, and that have a ticket.
create function conveyor.offers_of_name(queue text, wanted text, room integer, has_group_gates boolean)
returns table (job_id bigint, its_group text) language plpgsql stable as $$
declare
  reach constant integer := room + conveyor.most_passed_over();
begin
  return query
    with ticketed as materialized (
      select group_name from conveyor.tickets where queue_name = queue and name >= wanted and name <= wanted
      order by name, priority, turn limit reach)
    select case when can_start then id end, group_name::text from (
      select id, null as group_name, not conveyor.is_expired(state, expires_at) as can_start,
             row_number() over (rows unbounded preceding) as nth
      from (select id, state, expires_at from conveyor.jobs
            where queue_name = queue and state = 'waiting' and name = wanted and num_nonnulls(group_name) between 0 and 0
            order by num_nonnulls(group_name), priority, id limit reach) waiting
      union all
      select id, group_name, not conveyor.is_expired(state, expires_at)
               and conveyor.group_lets_start(queue, wanted, group_name, ordered, id, has_group_gates),
             row_number() over (rows unbounded preceding)
      from (select id, state, expires_at, group_name, ordered from conveyor.jobs
            where queue_name = queue and state = 'delayed' and name >= wanted and name <= wanted
              and run_at <= statement_timestamp()
            order by name, run_at limit reach) due
      offset 0) judged
    where can_start or nth = reach
    union all
    select conveyor.offers_of_lane(queue, wanted, group_name, room, has_group_gates), group_name
    from (select group_name from ticketed group by group_name offset 0) groups
    union all
    select null, null from ticketed having count(*) = reach
    limit room;
end $$;

-- It may list a job twice. A schedule's job has a negative id.
create function conveyor.offers(queue text, most integer, has_group_gates boolean)
returns table (job_id bigint, its_name text, its_group text) language plpgsql stable as $$
declare
  reach constant integer := most + conveyor.most_passed_over();
  room integer;
  listed integer;
  total integer := 0;
begin
  return query
    select job.* from (select * from conveyor.canaries where queue_name = queue limit reach) pass, lateral (
      select id, name::text, group_name::text from conveyor.jobs
      where id = pass.job_id and (state = 'waiting' and not conveyor.is_expired(state, expires_at)
                                  and conveyor.pass_frees(pass, name, group_name)) is true offset 0) job;
  if conveyor.is_held(queue, '__all__') then
    return;
  end if;

  for its_name in select name from conveyor.waiting_heads(queue) union select conveyor.names_in_state(queue, 'delayed') loop
    continue when conveyor.is_held(queue, its_name);
    room := least(most, conveyor.headroom(queue, its_name, '__all__'));
    continue when room = 0;
    return query select o.job_id, its_name, o.its_group from conveyor.offers_of_name(queue, its_name, room, has_group_gates) o;
    get diagnostics listed = row_count;
    total := total + listed;
    exit when total >= reach;
  end loop;

  -- What only a worker can make waiting: the groups that have a check, the parents and the schedules.
  return query
    with checked as materialized (
      select group_name from conveyor.group_checks where queue_name = queue and due_at <= statement_timestamp() + '1 s'
      order by due_at limit reach
    ), parents as materialized (
      select parent_id from conveyor.flow_checks order by parent_id limit reach
    ), ticks as materialized (
      select s, job ->> 'name' as name, job -> 'groups' ->> 0 as group_name, job ? 'ordered' as ordered
      from conveyor.due_schedules(queue, null, null, reach) s)
    (select conveyor.offers_of_lane(queue, name, group_name, most, has_group_gates), name, group_name::text
     from (select group_name, name from (select group_name from checked group by group_name offset 0) groups,
                                        lateral (select distinct name from conveyor.lanes_of(queue, group_name)) lanes
           where not conveyor.is_held(queue, name) offset 0) lanes
     limit reach)
    union all
    select job.* from (select distinct parent_id from parents) checked_parents, lateral (
      select id, name::text, group_name::text from conveyor.jobs
      where id = checked_parents.parent_id and case
        when (queue_name, state) <> (queue, 'waiting-children') or dedup_key is not null or run_at > statement_timestamp()
             or conveyor.is_expired(state, expires_at) then false
        else not conveyor.must_wait_for_children(id, on_child_failure) and not conveyor.is_held(queue, name)
             and conveyor.group_lets_start(queue, name, group_name, ordered, id, has_group_gates) end offset 0) job
    union all
    select -row_number() over (), name, group_name from ticks
    where conveyor.tick_adds_job(s) and not conveyor.is_held(queue, name)
      and conveyor.group_lets_start(queue, name, group_name, ordered, null, has_group_gates)
    union all
    select null, null, null
    where reach in ((select count(*) from checked), (select count(*) from parents), (select count(*) from ticks));
end $$;

-- Whether someone waits for a job that has expired: its parent, the next in its order or with its key, or a
-- client that watches it. Any other can stay as it is until a worker comes.
create function conveyor.is_expiry_awaited(queue text) returns boolean language plpgsql stable as $$
declare
  reach constant integer := conveyor.most_passed_over();
  blocking constant bigint[] := array(
    select job_id from conveyor.expiries where queue_name || '' = queue and may_block and expires_at <= statement_timestamp()
    order by queue_name || '', expires_at limit reach);
  watched bigint[];
begin
  if not pg_is_in_recovery() then  -- A replica cannot read the watchers.
    watched := array(
      select unnest(coalesce(job_ids, array(
        select job_id from conveyor.expiries where queue_name = queue and expires_at <= statement_timestamp()
        order by expires_at, job_id limit reach)))
      from conveyor.watchers where queue_name = queue and expires_at > statement_timestamp());
  end if;
  return cardinality(blocking) = reach
      or (cardinality(watched) >= reach and (select due from conveyor.count_due_expiries(queue, reach)) = reach) is true
      or exists (select from conveyor.jobs where id = any (blocking || watched) and (
           conveyor.is_expired(state, expires_at)
           and (parent_id is not null or ordered or is_key_shared or id = any (watched))) is true);
end $$;

-- Whether a name has a job that is due, or that a worker might make so. The group may be '__all__'.
create function conveyor.may_have_job_to_try(queue text, wanted text, wanted_group text) returns boolean
language plpgsql stable as $$
begin
  return case when wanted_group <> '__all__' then conveyor.may_have_jobs(queue, wanted, wanted_group) else
      wanted = (select name from conveyor.jobs where queue_name = queue and state = 'waiting' and name >= wanted order by name limit 1)
      or (select run_at from conveyor.jobs where queue_name = queue and state = 'delayed' and name >= wanted and name <= wanted
          order by name, run_at limit 1) <= statement_timestamp()
      or exists (select from conveyor.flow_checks)
         and exists (select from conveyor.jobs where (state, queue_name, name) = ('waiting-children', queue, wanted)) end
    or exists (select from conveyor.due_schedules(queue, null, null, conveyor.most_passed_over()) where job ->> 'name' = wanted);
end $$;

-- Whether a breaker is due a step that could let jobs through.
create function conveyor.is_breaker_due(queue text) returns boolean language plpgsql stable as $$
declare
  reach constant integer := conveyor.most_passed_over();
begin
  return exists (
    with due as materialized (
      (select job_name::text, group_name from conveyor.breakers where queue_name = queue and retry_at <= statement_timestamp()
       order by retry_at limit reach)
      union all
      (select job_name, group_name from conveyor.breaker_checks where queue_name = queue and due_at <= statement_timestamp()
       order by due_at limit reach))
    select from due having count(*) >= reach
    union all
    select from due, lateral (
      select step from conveyor.breaker_steps(queue) s where (s.job_name, s.group_name) = (due.job_name, due.group_name)
      offset 0) next
    where step in ('test', 'close', 'wait')
      and not exists (select from conveyor.pauses_holding(queue, job_name, due.group_name) where hold <> 'breaker' offset 0)
      and exists (select from unnest(conveyor.stored_names(queue, job_name)) name
                  where conveyor.may_have_job_to_try(queue, name, due.group_name) offset 0));
end $$;

-- Whether a parent of this queue must fail or wake for a child, or a dedup_key may pass to the next job in line.
create function conveyor.has_jobs_to_judge(queue text) returns boolean language plpgsql stable as $$
begin
  return exists (
    select from (select * from conveyor.flow_checks order by parent_id limit conveyor.most_passed_over()) checks
    where queue_name = queue or exists (
      select from conveyor.jobs where id = checks.parent_id and case
        when (queue_name, state) = (queue, 'waiting-children') then dedup_key is not null
          or conveyor.fails_with_child(on_child_failure) and conveyor.child_in(id, '{failed,cancelled}') is not null
        when (queue_name, state, on_child_failure) = (queue, 'delayed', 'steps') then conveyor.has_children_to_collect(id) end offset 0));
end $$;

-- The jobs that are running or could start now, up to `most`, which should be the slots of as many workers as
-- there may be. It runs as its owner, so a role needs only USAGE on the schema and EXECUTE on this.
create function conveyor.demand(queue text, most integer default 1000) returns integer language plpgsql stable
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set enable_memoize = off
set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  has_group_gates constant boolean := exists (select from conveyor.group_limits where queue_name = queue)
                                   or exists (select from conveyor.ramps where queue_name = queue);
  room integer;
  active bigint;
  has_active boolean;
  startable bigint;
  has_given_up boolean;
begin
  perform conveyor.check_one_queue(queue, '__all__');
  if (most between 1 and 1000000) is not true then
    raise check_violation using message = format('most must be from 1 to 1,000,000, not %s', coalesce(most::text, 'NULL'));
  end if;
  -- A dead worker's jobs will start again, unless they are held. Even then a worker must put them back.
  select count(*) filter (where case when conveyor.is_silent(worker_id) then not exists (
           select from conveyor.pauses_holding(queue, name, first.group_name) offset 0) else true end), count(*) > 0
  into active, has_active
  from (select name, group_name, worker_id from conveyor.jobs where state = 'active' and queue_name = queue limit most) first;

  room := least(most - active, conveyor.headroom(queue, '__all__', '__all__'));
  if room > 0 then
    with offered as materialized (
      select * from conveyor.offers(queue, room, has_group_gates)
    ), lanes as materialized (
      select its_name, its_group, has_gates,
             least(count(*), case when has_gates then conveyor.headroom(queue, its_name, its_group) end) as jobs
      from (select distinct *, has_group_gates and its_group is not null as has_gates from offered where job_id is not null) jobs
      group by its_name, its_group, has_gates
    ), shares as (  -- A group's room goes to one name after another.
      select its_name, greatest(0, least(jobs, case when has_gates then conveyor.headroom(queue, '__all__', its_group)
               + jobs - sum(jobs) over (partition by its_group order by its_name) end)) as jobs
      from lanes)
    select least(room, coalesce(sum(jobs), 0)), exists (select from offered where job_id is null) into startable, has_given_up
    from (select least(sum(jobs), conveyor.headroom(queue, its_name, '__all__')) as jobs from shares group by its_name) names;
  end if;

  if active + coalesce(startable, 0) > 0 then
    return active + coalesce(startable, 0);
  end if;
  return (has_active or has_given_up is true or conveyor.has_jobs_to_judge(queue) or conveyor.is_expiry_awaited(queue)
          or conveyor.is_breaker_due(queue))::integer;
end $$;
