-- Claiming for batch handlers. A claim takes a job for each free slot in the usual way, so that priority and
-- turns decide which batches begin. It then fills those batches, within the same pauses and limits.

create function conveyor.batch_rule(batches jsonb, name text) returns table (size integer, wait interval)
language sql immutable as $$
  select (rule -> 0)::integer, (rule -> 1)::float8 * interval '1 s'
  from (select coalesce(batches -> name, batches -> '__all__')) given (rule)
$$;

-- When the wait ends for the jobs of one name and one group (or none), if they are too few to start before
-- then: never, if there are none. It counts from the newest, as dead entries lie before the oldest.
create function conveyor.gathers_until(queue text, batches jsonb, wanted text, its_group text) returns timestamptz
language plpgsql stable as $$
declare
  rule record;
  reach integer;
  waiting integer;
  ends_at timestamptz;
begin
  select * into rule from conveyor.batch_rule(batches, wanted) where wait > '0';
  if not found then
    return null;
  end if;
  foreach reach in array array[1, rule.size] loop  -- In a backlog, even the newest has waited long enough.
    select count(*), coalesce(min(run_at), 'infinity') + rule.wait into waiting, ends_at from (
      (select run_at from conveyor.jobs
       where its_group is null and (queue_name, state, name, num_nonnulls(group_name)) = (queue, 'waiting', wanted, 0)
       order by priority desc, id desc limit reach)
      union all
      (select run_at from conveyor.grouped_jobs
       where (queue_name, stage, group_name, lane) = (queue, 'waiting', its_group, wanted)
       order by rank desc, id desc limit reach)) newest;
    if waiting = rule.size or ends_at <= statement_timestamp() then
      return null;
    end if;
    exit when waiting = 0;
  end loop;
  return ends_at;
end $$;

-- The names whose jobs with no group need not go on waiting (null for every name), and the seconds until
-- there is another. A held name starts only canaries, and those do not wait.
create function conveyor.gathered_names(who conveyor.claimant, out names text[], out wait float8)
language plpgsql as $$
begin
  if who.handled is null and (who.batches -> '__all__' -> 1)::float8 = 0 then
    return;
  end if;
  select coalesce(array_agg(name) filter (where ends_at is null), '{}'),
         date_part('epoch', nullif(min(ends_at), 'infinity') - statement_timestamp()) into names, wait
  from (select name, case when who.batches ?| array[name, '__all__'] and not conveyor.is_held_for(who, name)
                          then conveyor.gathers_until(who.queue, who.batches, name, null) end
        from unnest(coalesce(who.handled, array(select name from conveyor.waiting_heads(who.queue)))) name
        offset 0) looked (name, ends_at);
end $$;

-- A lane that is gathering has a check in place of a ticket, so a later ticket may miss its oldest jobs.
create function conveyor.may_be_gathering(queue text, wanted text) returns boolean language plpgsql stable as $$
begin
  return (select due_at from conveyor.first_check(queue, wanted, '-infinity')) is not null;
end $$;

-- Starts up to `missing` more jobs of one name and priority for each of some groups, which this claim has just
-- served. A lane that was left too short to start has lost its ticket, so each gets a new one first.
create function conveyor.fill_group_batches(
  who conveyor.claimant, is_gated boolean, groups text[], first_ids bigint[], level integer, missing integer,
  ticket_cursor float8[], out claimed text, out started integer, out wait float8
) language plpgsql as $$
declare
  names constant text[] := who.handled || '{__all__}';
  free integer := missing * cardinality(groups);
  ticket conveyor.tickets;
  part record;
begin
  with issued as (
    insert into conveyor.tickets as t (queue_name, group_name, name, priority, ordered, first_id)
    select who.queue, unnest(groups), names[1], level, false, unnest(first_ids) returning t)
  select (t).* into ticket from issued limit 1;
  if is_gated then
    select * into free, wait from conveyor.room_for_ticket(who, ticket, free);
  end if;
  part := conveyor.serve_groups(
    who, (is_gated, true, true, false), groups, level, least(case when ticket_cursor[1] = level then ticket_cursor[2] end, ticket.turn),
    date_part('epoch', clock_timestamp()), missing, free, names,
    case when is_gated then conveyor.gates(who.queue, names, clock_timestamp()) end);
  claimed := part.claimed;
  started := part.started;
  wait := least(wait, part.wait);
end $$;

-- Like take_turns, for any queue, but `filled` counts slots. A job on its last stall or its last retry has
-- a slot to itself, so that no other job's fault can fail it for good.
--
-- A pause waits for the claim, and its reply is one value. So it begins only as many batches at once as
-- `enough` jobs would fill, and more once they prove small. At three times that, it stops filling them.
create function conveyor.claim_batches(
  who conveyor.claimant, is_gated boolean, has_tickets boolean, slots integer, last_priority integer, last_id bigint,
  inout ticket_cursor float8[], out claimed text, out filled integer, out wait float8
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  enough constant integer := 10000;
  largest constant integer := (select max((value -> 0)::integer) from jsonb_each(who.batches));
  filler conveyor.claimant := who;
  jobs integer := 0;
  parts text[] := '{}';
  wanted integer;
  firsts record;
  kind record;
  rest record;
begin
  filler.batches := null;
  filler.skips_last_stalls := true;
  filler.is_filling := true;
  loop
    wanted := least(slots - coalesce(filled, 0),
                    greatest(enough / largest, least(3 * filled, (enough - jobs) * filled / greatest(jobs, 1))));
    if has_tickets then
      firsts := conveyor.take_turns(who, is_gated, wanted, last_priority, last_id, ticket_cursor);
      ticket_cursor := firsts.ticket_cursor;
    else
      firsts := conveyor.serve_ungrouped(who, is_gated, wanted, 2147483647, last_priority, last_id);
    end if;
    exit when firsts.started is null;
    filled := coalesce(filled, 0);
    jobs := jobs + firsts.started;
    parts := parts || firsts.claimed;
    wait := least(wait, firsts.wait);
    for kind in
      select name, level, calls * size - begun as missing, sum(calls) as calls,
             array_agg(its_group) filter (where its_group is not null) as groups, array_agg(first_id) as first_ids,
             min(last_place) as last_place
      from (select name, its_group, size, count(*)::integer, ceil(count(*)::float8 / size)::integer,
                   max(priority), case when who.is_lifo then 0 else min(id) end, max(array[priority, conveyor.place_for(who, id)])
            from json_array_elements(concat('[', firsts.claimed, ']')::json) job,
            lateral (select (job ->> 0)::integer, (job ->> 1)::bigint, job ->> 3, job ->> 15,
                            (job ->> 6)::integer >= greatest(1, (job ->> 7)::integer - 1)
                              or (job ->> 4)::integer >= greatest(2, (job ->> 5)::integer) offset 0
                    ) fields (priority, id, name, its_group, runs_alone),
            lateral (select coalesce(case when not runs_alone then size end, 1) from conveyor.batch_rule(who.batches, name)) rule (size)
            group by 1, 2, 3) begun (name, its_group, size, begun, calls, level, first_id, last_place)
      group by name, level, missing, its_group is null order by last_place
    loop
      filled := filled + kind.calls;
      if kind.groups is null then
        last_priority := kind.level;
        last_id := abs(kind.last_place[2]);
      end if;
      kind.missing := least(kind.missing, (3 * enough - jobs) / coalesce(cardinality(kind.groups), 1));
      continue when kind.missing <= 0;
      filler.handled := array[kind.name];
      if kind.groups is null then
        rest := conveyor.serve_ungrouped(filler, is_gated, kind.missing, 2147483647, last_priority, last_id);
      else
        rest := conveyor.fill_group_batches(filler, is_gated, kind.groups, kind.first_ids, kind.level, kind.missing, ticket_cursor);
      end if;
      jobs := jobs + coalesce(rest.started, 0);
      parts := parts || rest.claimed;
      wait := least(wait, rest.wait);
    end loop;
    exit when filled = slots or firsts.started < wanted;
    if jobs >= enough then
      wait := 0.001;
      exit;
    end if;
  end loop;
  claimed := array_to_string(parts, ',');
end $$;
revoke execute on function conveyor.claim_batches from public;
