-- Reading the line of tickets, at a cost that does not depend on how many are of names that the worker
-- must step over.

-- The first tickets that a worker may take, from a place in the line and up to the priority `worst`.
-- `gated` names are left out too. With `locks`, it takes each one's group's lock, or else skips the ticket.
create function conveyor.next_tickets(
  who conveyor.claimant, gated text[], from_priority integer, from_turn float8, worst bigint, wanted integer, locks boolean
) returns conveyor.tickets[] language plpgsql as $$
declare
  queue constant text := who.queue;
  takes_all constant boolean := who.handled is null and who.held = '{}' and gated = '{}';
  stretch constant integer := case when not takes_all then 200 + 4 * wanted end;
  found_now conveyor.tickets[] := array(
    select ticket from (
      select t as ticket, name, group_name from conveyor.tickets t
      where queue_name = queue and (priority, turn) >= (from_priority, from_turn) and priority <= worst
      order by priority, turn limit stretch) line
    where case when not takes_all and (name = any (gated) or not conveyor.takes_name(who, name)) then false
               else not locks or pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, group_name)) end
    limit wanted);
begin
  if takes_all or cardinality(found_now) = wanted then
    return found_now;
  elsif (select turn from conveyor.tickets
         where queue_name = queue and (priority, turn) >= (from_priority, from_turn) and priority <= worst
         order by priority, turn offset stretch limit 1) is null then
    return found_now;
  end if;
  -- Too many are in the way, so it merges the line of each name. It finds the names from their newest
  -- tickets, as dead ones lie before the oldest.
  return array(
    with recursive names (name) as (
      (select name from conveyor.tickets where queue_name = queue order by name desc, priority desc, turn desc limit 1)
      union all
      select (select t.name from conveyor.tickets t where queue_name = queue and t.name < names.name
              order by t.name desc, priority desc, turn desc limit 1)
      from names where name is not null)
    select ticket from (
      select ticket, group_name
      from (select name from names where name <> all (gated) and conveyor.takes_name(who, name) offset 0) taken, lateral (
        select t as ticket, priority, turn, group_name from conveyor.tickets t
        where queue_name = queue and (t.name, priority, turn) >= (taken.name, from_priority, from_turn) and t.name <= taken.name
        order by t.name, priority, turn limit 2 * wanted) of_name
      where priority <= worst order by priority, turn offset 0) line
    where not locks or pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, group_name))
    limit wanted);
end $$;

-- Deletes the groups' tickets of one priority, from `since` to `back`, and returns what each of their lanes
-- offers: its next `share` jobs, and one more if it has any. Of the tickets further back, it takes only
-- those that may lead to a group's oldest jobs, and no job `may_start` that one of the rest could precede.
-- `place` is a group's position in `groups`.
--
-- A lane that is paused, or is gathering a batch, offers nothing except a row with no job if that will end by
-- itself. One snapshot reads the pauses and the ordered heads, so a head that fails is seen together with its hold.
-- Expired jobs are left out. That may leave their lane with no ticket, until their end leaves a check.
create function conveyor.redeem_tickets(
  who conveyor.claimant, groups text[], level integer, since float8, back float8, share integer
) returns table (
  place bigint, name text, ordered boolean, first_id bigint, turn float8, paused_until timestamptz,
  priority integer, id bigint, location tid, may_start boolean
) language plpgsql as $$
#variable_conflict use_column
declare
  queue constant text := who.queue;
  takes_all constant boolean := who.handled is null and who.held = '{}';
begin
  return query
    with redeemed as materialized (
      select * from (
        select *, row_number() over oldest_first as nth,
               nth_value(case when turn > back then first_id end, share + 2) over oldest_first as unread_id
        from (select place, name, ordered, min(turn) as turn,
                     case when who.batches is not null and conveyor.may_be_gathering(queue, groups[place]) then 0
                          else min(first_id) end as first_id,
                     case when not who.is_lifo then 8 * share * max(stride)::bigint end as span,
                     array_agg(location) as locations
              from unnest(groups) with ordinality line (its_group, place), lateral (
                select * from conveyor.tickets_of(queue, its_group, level, since) limit 200000) own
              where takes_all or conveyor.takes_name(who, name)
              group by 1, 2, 3) lanes
        window oldest_first as (partition by place order by turn <= back, first_id
                                rows between unbounded preceding and unbounded following)) ranked
      where turn <= back or nth <= share + 1
    ), deleted as (
      delete from conveyor.tickets where ctid = any (array(select unnest(locations) from redeemed)))
    select place, lane.name, lane.ordered, first_id, turn, ends_at, next.rank, next.id, next.location,
           next.rank = level and (next.id > unread_id and not who.is_lifo) is not true
    from redeemed lane,
    lateral (select coalesce(
               case when (select min(group_name) from conveyor.paused_groups) is not null then (
                 select coalesce(expires_at, 'infinity') from conveyor.group_pauses_covering(queue, lane.name, groups[lane.place])
                 limit 1) end,
               case when who.batches is not null and not lane.ordered
                    then conveyor.gathers_until(queue, who.batches, lane.name, groups[lane.place]) end) offset 0) its_pause (ends_at),
    lateral (
      -- An index scan checks every entry to the end of its page, unless a bound stops it. So the stretch
      -- that should hold the next jobs is read first. The second scan goes on into worse priorities.
      (select * from (
         (select rank, id, location, expires_at from conveyor.grouped_jobs j
          where (queue_name, stage, group_name, j.lane, rank) = (queue, 'waiting', groups[lane.place], lane.name, level)
            and id >= first_id and id < first_id + span
          order by id limit share + 1)
         union all
         (select rank, id, location, expires_at from conveyor.grouped_jobs j
          where (queue_name, stage, group_name, j.lane, rank) = (queue, 'waiting', groups[lane.place], lane.name, level)
            and id >= first_id and who.is_lifo
          order by id desc limit share + 1)
         union all
         (select rank, id, location, expires_at from conveyor.grouped_jobs j
          where (queue_name, stage, group_name, j.lane) = (queue, 'waiting', groups[lane.place], lane.name)
            and (rank, id) >= (level, case when who.is_lifo then 9223372036854775807 else first_id + coalesce(span, 0) end)
          order by rank, id limit share + 1)) unordered
       where ends_at is null and not lane.ordered limit share + 1)
      union all
      select priority, id, location, expires_at
      from (select * from conveyor.ordered_head(queue, groups[lane.place]) where ends_at is null and lane.ordered offset 0) head
      where (head.state, head.name, head.priority) = ('waiting', lane.name, level)
      union all
      select null, null, null, null where isfinite(ends_at)) next
    where not conveyor.is_expired('waiting', next.expires_at)
    order by place, next.rank, conveyor.place_for(who, next.id);
end $$;
