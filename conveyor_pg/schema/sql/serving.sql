-- Serving groups: starting their jobs, within their pauses, order, limits and ramps. The caller holds both
-- barriers and the groups' locks, so what these functions count cannot rise under them.

-- What a queue has that can hold a group's job back, apart from pauses. A rival is a worker that
-- takes names which the claiming one does not.
create type conveyor.group_rules as (has_name_gates boolean, has_limits boolean, has_ramps boolean, has_rivals boolean);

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

-- Whether a group has a better job than this worker's, which only a rival can start. The last of the group's
-- room is then left to it, or else the worker whose jobs end would refill that room for ever. This does for a
-- group's limit what share_room does for a queue's, but writes no note, as there may be a million groups.
create function conveyor.owes_rival(who conveyor.claimant, wanted text, own_priority integer, own_id bigint)
returns boolean language plpgsql as $$
begin
  return exists (
    select from conveyor.lanes_of(who.queue, wanted) lane
    where (priority, first_id) < (own_priority, own_id) and name <> all (who.handled) and not conveyor.is_held_for(who, name)
      and not exists (select from conveyor.group_pauses_covering(who.queue, lane.name, wanted) offset 0)
      and exists (select from conveyor.served_queues w
                  where queue_name = who.queue and expires_at > statement_timestamp() and revision > 1
                    and (job_names is null or lane.name = any (job_names)) and not paused_locally
                    and not exists (select from conveyor.worker_pauses where worker_id = w.worker_id offset 0) offset 0));
end $$;

-- Gives each of the groups one turn: up to `share` of its jobs of one priority, oldest first, and `free`
-- in all. Each lane that has more gets a new ticket. If its group has had a job, that goes to the back of
-- the line, at `back` and in the order of `groups`. `name_gates` are the gates of `names`, and that of
-- any other name is read when a job of it turns up.
--
-- A group needs only one ticket there. Those of its other lanes are put further back, so that a turn
-- does not rewrite them all, and they matter only if that first lane's name cannot be taken.
create function conveyor.serve_groups(
  who conveyor.claimant, rules conveyor.group_rules, groups text[], level integer, since float8, back float8,
  share integer, free integer, names text[], name_gates conveyor.gate[],
  out claimed text, out started integer, out full_names text[], out wait float8
) language plpgsql as $$
declare
  queue constant text := who.queue;
  further constant float8 := least(10, greatest(1, 8 * (back - since)));
  gates conveyor.gate[];
  gate conveyor.gate;
  allowed integer[];  -- for each gate, how many jobs it allowed when this call began
  room integer[];     -- for each gate, how many of those are left
  -- The groups' own gates come first, each at its group's place. The rest are found by their keys.
  own_count integer := 0;
  keys text[];
  -- The positions in `gates` of those that bind the job at hand.
  of_group integer;
  of_name integer;
  of_lane integer;
  binding integer;
  job record;
  place bigint := 0;  -- of that job's group in `groups`
  given integer;      -- how many jobs that group has had in this turn
  next_turn float8;
  chosen tid[] := '{}';
  chosen_groups text[] := '{}';
  left_over conveyor.tickets[] := '{}';
  to_check text[] := '{}';
  check_times timestamptz[] := '{}';
begin
  if rules.has_limits then
    rules.has_limits := conveyor.may_be_limited(queue, groups);
  end if;
  if rules.has_ramps then
    rules.has_ramps := exists (select from unnest(groups) wanted, lateral (
      select from conveyor.ramps where (queue_name, group_name) = (queue, wanted) offset 0) ramp);
  end if;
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

  for job in select * from conveyor.redeem_tickets(who, groups, level, since, back, share) loop
    if job.id is null then  -- The lane is held up by something that will end by itself.
      to_check := to_check || groups[job.place];
      check_times := check_times || job.paused_until;
      continue;
    elsif job.place <> place then
      place := job.place;
      given := 0;
      next_turn := back + place * 1e-6::float8;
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
      if rules.has_rivals and room[of_group] = 1 and given < share and conveyor.owes_rival(who, groups[place], job.priority, job.id) then
        room[place] := 0;
        allowed[place] := 0;
        to_check := to_check || groups[place];  -- in case the rival goes away
        check_times := check_times || (clock_timestamp() + '1 s');
      end if;
      -- A lane that was full already gets no ticket. Whatever makes room will issue one.
      continue when allowed[of_group] = 0 or allowed[of_lane] = 0;
    end if;
    if given < share and free > 0 and job.may_start
       and (gates is null or least(room[of_group], room[of_name], room[of_lane], 1) > 0) then
      chosen := chosen || job.location;
      chosen_groups := chosen_groups || groups[place];
      given := given + 1;
      free := free - 1;
      if gates is not null then
        foreach binding in array array_remove(array[of_group, of_name, of_lane], null) loop
          room[binding] := room[binding] - 1;
        end loop;
      end if;
    else
      left_over := left_over || row(
        case when job.priority <> level then back when given = 0 then job.turn else next_turn end,
        case when who.is_lifo and job.priority = level and not job.ordered then job.first_id else job.id end,
        job.priority, job.ordered, queue, groups[place], job.name,
        least(1000000000, 1 + abs(job.id - job.first_id) / greatest(given, 1)))::conveyor.tickets;
      if given > 0 and room[of_name] is distinct from 0 then
        next_turn := back + further;
      end if;
    end if;
  end loop;

  if left_over <> '{}' then
    -- A gate may have refused one lane before the group had a job from another.
    insert into conveyor.tickets
    select case when gates is not null and min(turn) < back and group_name = any (chosen_groups)
                then back + array_position(groups, group_name) * 1e-6::float8 else min(turn) end,
           min(first_id), priority, ordered, queue, group_name, name, max(stride) from unnest(left_over)
    group by priority, ordered, group_name, name;
  end if;
  if to_check <> '{}' then
    perform conveyor.recheck_groups_at(queue, to_check, check_times);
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
  full_names text[] := '{}';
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
    exit when started = free or '__all__' = any (full_names);
    continue when canary.name = any (full_names);
    if not pg_try_advisory_xact_lock(conveyor.group_lock_key(who.queue, canary.group_name)) then
      -- This claim may yet get the lock and drop a paused group's tickets, and then none would come here again.
      perform conveyor.recheck_groups(who.queue, canary.group_name);
      wait := 0;
      continue;
    end if;
    moment := clock_timestamp();
    gates := conveyor.group_gates(who.queue, array[canary.group_name], rules.has_ramps, moment)
          || case when rules.has_name_gates then conveyor.gates(who.queue, array[canary.name, '__all__'], moment) end;
    is_allowed := not exists (select from unnest(gates) where allowance = 0 and job_name in (canary.name, '__all__'));
    full_names := full_names || array(select job_name from unnest(gates) where allowance = 0 and group_name = '__all__');
    select * into one from conveyor.start_chosen(who, rules, array(
      select j.ctid from conveyor.jobs j, lateral (
        select from conveyor.canaries where job_id = j.id for update skip locked) still_issued
      where id = (canary.pass).job_id and (
        is_allowed and state = 'waiting' and conveyor.pass_frees(canary.pass, name, j.group_name)
        and (not ordered or id = (select id from conveyor.ordered_head(who.queue, j.group_name)))) is true),
      array[canary.group_name], gates);
    wait := least(wait, one.wait);
    if one.started > 0 then
      perform conveyor.spend_passes(array[(canary.pass).job_id]);
      claimed := concat_ws(',', claimed, one.claimed);
      started := started + 1;
    end if;
  end loop;
end $$;
