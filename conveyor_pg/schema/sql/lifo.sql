-- Choosing the next jobs for a worker that takes the newest first. Priority still comes before age.

-- Reads two bounded stretches of the best priority: the newest ids, and those from the cursor down. The
-- entries between them are of jobs that were claimed lately. Whatever they do not supply comes by name.
create function conveyor.lock_newest(
  who conveyor.claimant, gated text[], slots integer, last_priority integer, last_id bigint
) returns tid[] language plpgsql as $$
declare
  reach constant integer := 1000 + 4 * slots;
  level constant integer := (select priority from conveyor.first_before(who.queue, 2147483648));
  newest bigint;
  taken tid[];
begin
  if level is null then
    return '{}';
  elsif level = last_priority and last_id > 0 then
    newest := (select max(id) from conveyor.jobs);
  else
    last_id := null;
    newest := (select id from conveyor.jobs
               where queue_name = who.queue and state = 'waiting' and group_name is null and priority <= level
               order by priority desc, id desc limit 1);
  end if;
  taken := array(
    select locked.ctid from unnest(array[newest, least(last_id, newest - reach)]) top, lateral (
      select ctid from conveyor.jobs j
      where queue_name = who.queue and state = 'waiting' and group_name is null
        and priority >= level and priority <= level and id <= top and id > top - reach
        and (conveyor.may_take(who, j) and conveyor.takes_name(who, name) and name <> all (gated)) is true
      order by priority desc, id desc for update skip locked) locked
    limit slots);
  if cardinality(taken) < slots then
    taken := taken || conveyor.lock_by_name(
      who, conveyor.runnable_heads(who.queue, who.handled, gated), slots - cardinality(taken), taken);
  end if;
  return taken;
end $$;
