-- Pruning the history. What people did is kept for ever, and what handlers, breakers and
-- ordered jobs did is not.

create index history_automatic on conveyor.pause_history (id)
  where hold = 'handler' and actor ~ '^job [0-9]+$'
     or actor = 'breaker' and (hold = 'breaker' or action in ('canary', 'ramp'))
     or actor = 'order' and group_name is not null;

-- Reads a batch of the automatic entries after `last_id`, and deletes those that are 30 days old, or an
-- hour old and 200,000 ids behind. Returns the id to go on from, which is `last_id` if none was that old.
--
-- The entry that last began or ended each hold stays. So a reader that has been away, for however
-- long, still ends up knowing what is paused. So does the newest entry, whose id tells of changes.
-- Groups come and go without end, so for them only the start of a pause that is still there stays.
create function conveyor.prune_history(last_id bigint) returns bigint language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
  newest constant bigint := (select id from conveyor.pause_history order by id desc limit 1);
  entry conveyor.pause_history;
  target text[] collate "C";
  is_needed boolean;
  doomed bigint[] := '{}';
begin
  for entry in
    select * from conveyor.pause_history
    where id > last_id and id < newest
      and (hold = 'handler' and actor ~ '^job [0-9]+$'
           or actor = 'breaker' and (hold = 'breaker' or action in ('canary', 'ramp'))
           or actor = 'order' and group_name is not null)
    order by id limit 1000
  loop
    exit when entry.happened_at
      > statement_timestamp() - case when entry.id < newest - 200000 then interval '1 hour' else '30 days' end;
    last_id := entry.id;
    target := array[entry.queue_name, entry.job_name];
    if entry.action not in ('paused', 'resumed', 'expired') then
      is_needed := false;
    elsif entry.group_name is null then
      is_needed := (
        select false from conveyor.pause_history
        where conveyor.kind_of_entry(group_name, actor) = 0
          and array[queue_name, job_name] <= target and (array[queue_name, job_name], id) > (target, entry.id)
          and hold = entry.hold and action in ('paused', 'resumed', 'expired')
        order by array[queue_name, job_name], id limit 1) is null;
    else
      is_needed := entry.action = 'paused' and exists (
        select from conveyor.paused_groups
        where (group_name, queue_name, job_name, hold) = (entry.group_name, entry.queue_name, entry.job_name, entry.hold)
          and paused_at <= entry.happened_at);
    end if;
    if not is_needed then
      doomed := doomed || entry.id;
    end if;
  end loop;
  delete from conveyor.pause_history where ctid = any (array(
    select ctid from conveyor.pause_history where id = any (doomed) for update skip locked));
  return last_id;
end $$;
revoke execute on function conveyor.prune_history from public;
