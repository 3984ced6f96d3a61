-- Serving groups: starting their jobs, within their pauses, order, limits and ramps. The caller holds both
-- barriers and the groups' locks, so what these functions count cannot rise under them.

-- What a queue has that can hold a group's job back, apart from pauses.
create type conveyor.group_rules as (has_name_gates boolean, has_limits boolean, has_ramps boolean);

-- Locks and starts jobs that have been chosen, and charges their gates. A job that someone has locked is
-- left, and its group gets a check.
create function conveyor.start_chosen(
  who conveyor.claimant, rules conveyor.group_rules, chosen tid[], groups text[], gates conveyor.gate[],
  out claimed text, out started integer, out full_names text[], out wait float8
) language plpgsql as $$
declare
  moment constant timestamptz := clock_timestamp();  -- after the end of every job that has made room for these
  taken tid[];
  names text[];
  missed text[];
  charged record;
begin
  select array_agg(locked.ctid) filter (where locked.ctid = location), array_agg(name) filter (where locked.ctid = location),
         array_agg(its_group) filter (where locked.ctid = location),
         array_agg(its_group) filter (where locked.ctid is distinct from location)
  into taken, names, groups, missed
  from unnest(chosen, groups) given (location, its_group) left join lateral (
    select ctid, name::text from conveyor.jobs j where ctid = location and conveyor.may_take(who, j)
    for update skip locked) locked on true
  where location is not null;
  if missed is not null then
    perform conveyor.recheck_groups_at(who.queue, missed, array_fill(moment + '0.5 s', array[cardinality(missed)]));
  end if;
  if gates is not null then
    charged := conveyor.charge_gates(who.queue, gates, coalesce(names, '{}'), groups, moment);
    full_names := charged.full_names;
    wait := charged.wait;
  end if;
  if rules.has_ramps then  -- A group's ramp begins with its first job.
    update conveyor.ramps set started_at = moment where ctid = any (array(
      select ramp.ctid from unnest(names, groups) starting (name, its_group), lateral (
        select ctid from conveyor.ramps
        where (queue_name, group_name) = (who.queue, its_group) and (job_name in (name, '__all__') and started_at is null) is true
        for update skip locked) ramp));
  end if;
  started := coalesce(cardinality(taken), 0);
  claimed := case when started > 0 then conveyor.start_jobs(who, taken, moment) end;
end $$;

-- Gives each of the groups one turn: up to `share` of its jobs of one priority, oldest first, and `free`
-- in all. A group's tickets from `since` on are replaced by one for each lane that has more to offer. If
-- it has had a job, they go to the back of the line, at `back` and in the order of `groups`. `name_gates`
-- are the gates of `names`, and that of any other name is read when a job of it turns up.
create function conveyor.serve_groups(
  who conveyor.claimant, rules conveyor.group_rules, groups text[], level integer, since float8, back float8,
  share integer, free integer, names text[], name_gates conveyor.gate[],
  out claimed text, out started integer, out full_names text[], out wait float8
) language plpgsql as $$
declare
  queue constant text := who.queue;
  takes_all constant boolean := who.handled is null and who.held = '{}';
  gates conveyor.gate[];
  gate conveyor.gate;
  -- These run beside `gates`. A group's own gate is at its place, and the others are found by their keys.
  allowed integer[];
  room integer[];
  keys text[];
  own_count integer := 0;
  of_group integer;
  of_name integer;
  of_lane integer;
  job record;
  place bigint := 0;
  given integer;
  chosen tid[] := '{}';
  chosen_groups text[] := '{}';
  left_over conveyor.tickets[] := '{}';
  paused text[] := '{}';
  paused_until timestamptz[] := '{}';
begin
  if rules.has_limits or rules.has_ramps then
    gates := conveyor.group_gates(queue, groups, rules.has_ramps, clock_timestamp());
    own_count := cardinality(groups);
  end if;
  gates := gates || name_gates;
  if gates is not null then
    select array_agg(allowance), array_agg(array[job_name, group_name]::text) filter (where ordinality > own_count)
    into allowed, keys from unnest(gates) with ordinality;
    room := allowed;
  end if;

  -- One snapshot reads the pauses and the ordered heads, so a head that fails is seen together with its hold.
  for job in
    with served as (
      delete from conveyor.tickets t
      using unnest(groups) with ordinality line (its_group, place), lateral (
        select * from conveyor.tickets_of(queue, its_group, level, since) limit 200000) seen
      where t.ctid = seen.location and (takes_all or conveyor.takes_name(who, seen.name))
      returning line.place, t.name, t.ordered, t.first_id, t.turn, t.stride)
    select lane.*, its_pause.ends_at, next.id, next.location
    from (select served.place, name, ordered, min(first_id) as first_id, min(turn) as turn,
                 8 * share * max(stride)::bigint as span from served group by 1, 2, 3) lane,
    lateral (select case when (select min(group_name) from conveyor.paused_groups) is not null then (
               select coalesce(expires_at, 'infinity') from conveyor.group_pauses_covering(queue, lane.name, groups[lane.place])
               limit 1) end offset 0) its_pause (ends_at),
    lateral (
      -- An index scan checks every entry to the end of its page, unless a bound stops it. So the stretch
      -- that should hold the next jobs is read first, and the rest only if it falls short.
      (select near.* from (values (first_id, first_id + span - 1), (first_id + coalesce(span, 0), 9223372036854775807))
                          stretch (low, high), lateral (
         select id, location from conveyor.grouped_jobs j
         where (queue_name, stage, group_name, j.lane, rank) = (queue, 'waiting', groups[lane.place], lane.name, level)
           and id between low and high
         order by id limit share + 1) near
       where ends_at is null and not lane.ordered limit share + 1)
      union all
      select id, location
      from (select * from conveyor.ordered_head(queue, groups[lane.place]) where ends_at is null and lane.ordered offset 0) head
      where (head.state, head.name, head.priority) = ('waiting', lane.name, level)
      union all
      select null, null where isfinite(ends_at)) next
    order by lane.place, next.id
  loop
    if job.id is null then
      paused := paused || groups[job.place];
      paused_until := paused_until || job.ends_at;
      continue;
    elsif job.place <> place then
      place := job.place;
      given := 0;
    end if;
    if rules.has_name_gates and job.name <> all (names) then
      names := names || job.name;
      foreach gate in array conveyor.gates(queue, array[job.name], clock_timestamp()) loop
        gates := gates || gate;
        keys := keys || array[job.name, '__all__']::text;
        allowed := allowed || gate.allowance;
        room := room || gate.allowance;
      end loop;
    end if;
    if gates is not null then
      of_group := case when own_count > 0 then place end;
      of_name := own_count + array_position(keys, array[job.name, '__all__']::text);
      of_lane := own_count + array_position(keys, array[job.name, groups[place]]::text);
      continue when allowed[of_group] = 0 or allowed[of_lane] = 0;
    end if;
    if given < share and free > 0 and (gates is null or least(room[of_group], room[of_name], room[of_lane], 1) > 0) then
      chosen := chosen || job.location;
      chosen_groups := chosen_groups || groups[place];
      given := given + 1;
      free := free - 1;
      if gates is not null then
        foreach of_lane in array array_remove(array[of_group, of_name, of_lane], null) loop
          room[of_lane] := room[of_lane] - 1;
        end loop;
      end if;
    else
      left_over := left_over || row(
        case when given = 0 then job.turn else back + place * 1e-6::float8 end, job.id, level, job.ordered, queue,
        groups[place], job.name, least(1000000000, 1 + abs(job.id - job.first_id) / greatest(given, 1)))::conveyor.tickets;
    end if;
  end loop;

  if left_over <> '{}' then
    -- A lane that had no room goes to the back too, if a later job of its group has been chosen.
    insert into conveyor.tickets
    select case when gates is not null and min(turn) < back and group_name = any (chosen_groups)
                then back + array_position(groups, group_name) * 1e-6::float8 else min(turn) end,
           min(first_id), level, ordered, queue, group_name, name, max(stride) from unnest(left_over)
    group by ordered, group_name, name;
  end if;
  if paused <> '{}' then
    perform conveyor.recheck_groups_at(queue, paused, paused_until);
  end if;
  select * into claimed, started, full_names, wait
  from conveyor.start_chosen(who, rules, chosen, chosen_groups, gates);
end $$;

-- Starts the canaries that have a group, one by one. A pass gets its job past one pause, and past no
-- limit and no earlier ordered job. `wait` is 0 if another claim had one's group.
create function conveyor.serve_canaries(
  who conveyor.claimant, rules conveyor.group_rules, free integer, out claimed text, out started integer, out wait float8
) language plpgsql as $$
declare
  canary record;
  moment timestamptz;
  gates conveyor.gate[];
  is_allowed boolean;
  one record;
begin
  started := 0;
  for canary in
    select pass, job.* from conveyor.canaries pass, lateral (
      select name::text, group_name from conveyor.jobs j
      where id = pass.job_id and (state = 'waiting' and group_name is not null and conveyor.may_take(who, j)
                                  and (who.handled is null or name = any (who.handled))) is true offset 0) job
    where pass.queue_name = who.queue and pass.group_name is not null
  loop
    exit when started = free;
    if not pg_try_advisory_xact_lock(conveyor.group_lock_key(who.queue, canary.group_name)) then
      wait := 0;
      continue;
    end if;
    moment := clock_timestamp();
    gates := conveyor.group_gates(who.queue, array[canary.group_name], rules.has_ramps, moment)
          || case when rules.has_name_gates then conveyor.gates(who.queue, array[canary.name, '__all__'], moment) end;
    is_allowed := not exists (select from unnest(gates) where allowance = 0 and job_name in (canary.name, '__all__'));
    select * into one from conveyor.start_chosen(who, rules, array(
      select j.ctid from conveyor.jobs j, lateral (
        select from conveyor.canaries where job_id = j.id for update skip locked) still_issued
      where id = (canary.pass).job_id and (
        is_allowed and state = 'waiting' and conveyor.pass_frees(canary.pass, name)
        and (not ordered or id = (select id from conveyor.ordered_head(who.queue, j.group_name)))) is true),
      array[canary.group_name], gates);
    wait := least(wait, one.wait);
    if one.started > 0 then
      delete from conveyor.canaries where job_id = (canary.pass).job_id;
      claimed := concat_ws(',', claimed, one.claimed);
      started := started + 1;
    end if;
  end loop;
end $$;
