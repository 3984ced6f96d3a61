-- Fair turns: how a queue that has tickets is claimed from. Priority comes first. Within a priority, the
-- groups at the front of the line get a job each and go to the back. If the line is shorter than the
-- number of free slots, they get equal shares.
--
-- Moving a ticket costs as much as running a job. So while the whole line goes round within a fifth of a
-- second, and nobody waits long for a turn, a turn is up to four jobs.

-- The jobs that have no group take turns as one group. They need no tickets, only a place in the line.
create table conveyor.ungrouped_turns (
  queue_name text collate "C" primary key,
  turn       float8 not null
) with (fillfactor = 20);
comment on table conveyor.ungrouped_turns is 'conveyor-pg: private; the place in line of the jobs that have no group';

-- Starts jobs that have no group, up to the priority `worst`. `started` is null if another worker is admitting.
create function conveyor.serve_ungrouped(
  who conveyor.claimant, is_gated boolean, wanted integer, worst bigint, last_priority integer, last_id bigint,
  out claimed text, out started integer, out wait float8
) language plpgsql as $$
declare
  taken tid[] := '{}';
  moment timestamptz;
  gathering_for float8;
begin
  if who.batches is not null then
    select * into who.handled, gathering_for from conveyor.gathered_names(who);
  end if;
  if is_gated then
    select * into taken, moment, wait from conveyor.admit_jobs(who, wanted, last_priority, last_id, worst);
  elsif '__all__' <> all (who.held) then
    taken := conveyor.lock_next_jobs(who, '{}', wanted, last_priority, last_id);
    if worst < 2147483647 and taken <> '{}' then
      started := cardinality(taken);
      taken := array(select ctid from conveyor.jobs where ctid = any (taken) and priority <= worst);
      perform conveyor.wake(who.queue) where cardinality(taken) < started;  -- Others may have skipped the rest.
    end if;
    moment := clock_timestamp();
  end if;
  wait := least(wait, gathering_for);
  started := cardinality(taken);
  claimed := case when started > 0 then conveyor.start_jobs(who, taken, moment) end;
end $$;

-- How many grouped jobs the queue's own limit or ramp has room for, of which the first is this ticket's.
create function conveyor.room_for_ticket(
  who conveyor.claimant, first conveyor.tickets, wanted integer, out room integer, out wait float8
) language plpgsql as $$
declare
  moment constant timestamptz := clock_timestamp();
  gate constant conveyor.gate[] := conveyor.gates(who.queue, '{__all__}', moment);
  allowance constant integer := (gate[1]).allowance;
begin
  room := least(wanted, allowance);
  if allowance is not null and conveyor.has_choosy_workers(who.queue, moment) then
    select * into room, wait from conveyor.share_room(who, who.worker || ' groups', array_fill(
      row(first.priority, first.first_id, first.name, null)::conveyor.candidate, array[greatest(room, 1)]), allowance);
  end if;
  if allowance = 0 then
    wait := least(wait, (conveyor.charge_gates(who.queue, gate, '{}', null, moment)).wait);
  end if;
end $$;

-- `ticket_cursor` is [priority, turn], where the worker's last claim found the line to begin. Like the
-- cursor in claim.sql, it skips dead index entries and is trusted within its own priority only.
--
-- `claimed` is as from start_jobs, and `started` is null for "cannot tell now". `wait` is the seconds until
-- it is worth asking again, and 0 if another claim is serving the groups that come next.
create function conveyor.take_turns(
  who conveyor.claimant, is_gated boolean, slots integer, last_priority integer, last_id bigint,
  inout ticket_cursor float8[], out claimed text, out started integer, out wait float8
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  queue constant text := who.queue;
  best constant integer := -2147483648;
  worst constant integer := 2147483647;
  -- Dropping the tickets of a great many blocked groups is spread over calls, as a pause waits for each.
  stop_at constant timestamptz := clock_timestamp() + '50 ms';
  rules conveyor.group_rules;
  has_canaries boolean;
  ungrouped_turn float8;
  ungrouped_level integer;  -- No job without a group can start at a better priority than this.
  has_ungrouped boolean;    -- Some may be left at that priority.
  gated text[] := '{}';     -- the names that have reached their limits
  names text[];
  name_gates conveyor.gate[];
  level integer := ticket_cursor[1];  -- the priority that is being served
  since float8 := ticket_cursor[2];   -- the turn from which the line is read
  is_from_head boolean := ticket_cursor is null;
  first conveyor.tickets;
  line conveyor.tickets[];
  extra_places integer := 0;  -- how many more tickets to read than the free slots need
  is_whole_line boolean;
  groups text[];
  turns float8[];
  free integer;
  turn_size integer;  -- how many jobs a turn is, when the line is long
  places integer;     -- how many tickets to read
  share integer;      -- how many jobs each group gets in this round
  ahead integer;      -- how many of the groups come before the jobs that have none
  back float8;        -- the turn of a ticket that goes to the back of the line now
  part record;
begin
  begin
    lock table conveyor.paused_groups, conveyor.group_limits in access share mode nowait;
  exception when lock_not_available then
    return;
  end;
  if not pg_try_advisory_xact_lock_shared(conveyor.group_barrier_lock_key(queue))
     or is_gated and not pg_try_advisory_xact_lock(conveyor.admission_lock_key(queue)) then
    return;
  end if;
  select is_gated, exists (select from conveyor.group_limits where queue_name = queue),
         exists (select from conveyor.ramps where queue_name = queue),
         exists (select from conveyor.canaries where queue_name = queue and group_name is not null),
         coalesce((select turn from conveyor.ungrouped_turns where queue_name = queue), 0)
  into rules.has_name_gates, rules.has_limits, rules.has_ramps, has_canaries, ungrouped_turn;
  if who.handled is not null and (rules.has_limits or rules.has_ramps) then
    rules.has_rivals := exists (select from conveyor.served_queues where queue_name = queue
                                and (job_names <@ who.handled) is not true and expires_at > statement_timestamp());
  end if;
  if is_gated and rules.has_ramps then
    perform conveyor.advance_ramps(who, clock_timestamp());
  end if;
  started := 0;
  ticket_cursor := array[best, 0];  -- It is never null after a claim, which tells the worker of the groups.
  if has_canaries then
    select * into claimed, started, wait from conveyor.serve_canaries(who, rules, slots);
  end if;
  -- The cursor is no use if a ticket has a better priority.
  if is_from_head or conveyor.next_tickets(who, gated, best, 0, level - 1::bigint, 1, false) <> '{}' then
    is_from_head := true;
    level := best;
    since := 0;
  end if;

  while started < slots loop
    -- Find the front of the line, and first start any jobs with no group that have a better priority.
    first := case when '__all__' <> all (who.held) then (conveyor.next_tickets(
      who, gated, level, since, case when is_from_head then worst else level end, 1, false))[1] end;
    if first.turn is null and not is_from_head then
      is_from_head := true;
      level := best;
      since := 0;
      continue;
    elsif first.turn is null or first.priority is distinct from ungrouped_level then
      if first.turn is null or conveyor.can_take_better(who, '{}', first.priority)
         or is_gated and exists (select from conveyor.canaries where queue_name = queue and group_name is null) then
        part := conveyor.serve_ungrouped(
          who, is_gated, slots - started, coalesce(first.priority - 1::bigint, worst), last_priority, last_id);
        claimed := coalesce(claimed || ',' || part.claimed, claimed, part.claimed);
        started := started + part.started;
        wait := least(wait, part.wait);
      end if;
      exit when first.turn is null or started = slots;
      ungrouped_level := first.priority;
      has_ungrouped := true;
    end if;
    level := first.priority;
    since := least(first.turn, date_part('epoch', clock_timestamp()));
    -- If it moved past a name that waits for room, the jobs with no group would get all of that room.
    if gated = '{}' then
      ticket_cursor := array[level, since];
    elsif not exists (select from conveyor.first_before(queue, level + 1::bigint)) then
      ticket_cursor := array[level, since];
    end if;
    if extra_places > 100 and clock_timestamp() > stop_at then
      wait := 0.001;
      exit;
    end if;

    -- Lock the groups at the front, and divide the free slots among them.
    free := slots - started;
    if is_gated then
      part := conveyor.room_for_ticket(who, first, free);
      free := part.room;
      wait := least(wait, part.wait);
      exit when free = 0;
    end if;
    -- Only a ticket that has been served has a stride, so its age is the time that a round has taken.
    turn_size := case when started = 0 and first.stride is not null and not (first.ordered or is_gated or rules.has_limits)
                       and since > date_part('epoch', clock_timestamp()) - 0.2 then greatest(1, least(4, free / 8)) else 1 end;
    places := (free + turn_size - 1) / turn_size + extra_places;
    line := conveyor.next_tickets(who, gated, level, since, level, places, true);
    if line = '{}' then
      wait := 0;
      exit;
    end if;
    select array_agg(group_name), array_agg(turn) into groups, turns
    from (select group_name, min(turn) as turn from unnest(line) group by 1 order by 2) firsts;
    back := date_part('epoch', clock_timestamp());
    is_whole_line := cardinality(line) < places or (line[cardinality(line)]).turn > back + 0.1;
    share := case when is_whole_line then greatest(1, free / cardinality(groups)) else turn_size end;

    -- The jobs with no group get a share if their turn has come. They lock the name '', which no group has.
    ahead := width_bucket(ungrouped_turn, turns);
    if has_ungrouped and ahead < free and (ahead < cardinality(groups) or is_whole_line) then
      has_ungrouped := last_id > 0 or (select priority from conveyor.first_before(queue, level + 1::bigint)) is not null;
      share := case when has_ungrouped and is_whole_line then greatest(1, free / (cardinality(groups) + 1)) else share end;
      if has_ungrouped and is_gated and ahead > 0 then
        groups := groups[:ahead];  -- Room under a limit may be scarce, so those that are ahead go first.
      elsif has_ungrouped and pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, '')) then
        part := conveyor.serve_ungrouped(who, is_gated, share, level, last_priority, last_id);
        claimed := coalesce(claimed || ',' || part.claimed, claimed, part.claimed);
        started := started + part.started;
        free := free - part.started;
        wait := least(wait, part.wait);
        has_ungrouped := part.started = share;
        if part.started > 0 then
          ungrouped_turn := back + (ahead + 0.5) * 1e-6;
          insert into conveyor.ungrouped_turns values (queue, ungrouped_turn)
          on conflict (queue_name) do update set turn = excluded.turn;
        end if;
        continue when free = 0;
      end if;
    elsif has_ungrouped and ahead < cardinality(groups) then
      groups := groups[:ahead];  -- If those that are ahead prove to be blocked, the jobs with no group are next.
    end if;

    -- Serve the groups.
    if is_gated then
      names := array(select name from unnest(line) union select '__all__');
      name_gates := conveyor.gates(queue, names, clock_timestamp());
      share := least(share, (select min(greatest(1, allowance / cardinality(groups))) from unnest(name_gates)));
    end if;
    part := conveyor.serve_groups(who, rules, groups, level, since, back, share, free, names, name_gates);
    claimed := coalesce(claimed || ',' || part.claimed, claimed, part.claimed);
    started := started + part.started;
    wait := least(wait, part.wait);
    gated := gated || part.full_names;
    -- While it finds nothing but blocked groups, it reads ever more of the line at once.
    extra_places := case when part.started = 0 then least(2 * extra_places + 8, 1000) else 0 end;
  end loop;
end $$;
revoke execute on function conveyor.take_turns from public;
