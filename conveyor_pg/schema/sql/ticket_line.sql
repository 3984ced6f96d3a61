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
