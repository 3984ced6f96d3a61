-- The slow sweep of a queue's groups, a page at a time. It repairs what no trigger saw, such as a job that was
-- written with triggers off, and removes the state of groups that have gone quiet.

-- Gives a ticket to each lane that has none and that nothing holds back, among the groups that follow
-- `last_group`. Returns where to go on, which is '' after the last page.
create function conveyor.sweep_tickets(queue text, inout last_group text, out has_issued boolean) language plpgsql as $$
declare
  page constant integer := 200;
  groups constant text[] := array(
    with recursive walked (group_name) as (
      select last_group collate "C"
      union all
      select (select min(following) from unnest('{waiting,ordered}'::text[]) wanted, lateral (
                select j.group_name from conveyor.grouped_jobs j
                where (queue_name, stage) = (queue, wanted) and j.group_name > walked.group_name
                order by j.group_name, lane, rank, id limit 1) first (following))
      from walked where group_name is not null)
    select group_name from walked where group_name > last_group limit page);
begin
  last_group := coalesce(groups[page], '');
  insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
  select queue, wanted, lane.* from unnest(groups) wanted, conveyor.lanes_of(queue, wanted) lane
  where case
    when (select true from conveyor.tickets_of(queue, wanted, lane.priority, 0) t
          where (t.name, t.ordered) = (lane.name, lane.ordered) and (t.ordered or t.first_id <= lane.first_id) limit 1) then false
    when exists (select from conveyor.group_pauses_covering(queue, lane.name, wanted) offset 0) then false
    when (select true from conveyor.first_check(queue, wanted, '-infinity')) then false
    else (select case when concurrency is null then true
                      else concurrency > (select running from conveyor.count_running(queue, wanted)) end
          from conveyor.limit_of_group(queue, wanted)) end;
  has_issued := found;
end $$;

-- Removes the buckets that are full again and the ramps that are over, and starts the ramps that no job has.
-- `is_fruitful` says that most of the page was removed, so the next is worth reading at once.
create function conveyor.sweep_gates(queue text, inout last_group text, out is_fruitful boolean) language plpgsql as $$
declare
  page constant integer := 1000;
  groups constant text[] := array(
    (select group_name from conveyor.buckets where queue_name = queue and group_name > last_group and group_name <> '__all__'
     order by group_name limit page)
    union
    (select group_name from conveyor.ramps where queue_name = queue and group_name > last_group and group_name <> '__all__'
     order by group_name limit page)
    order by 1 limit page / 2);
  removed integer;
begin
  last_group := coalesce(groups[page / 2], '');
  with due as (
    select ramp.* from unnest(groups) wanted, lateral (
      select ctid, started_at from conveyor.ramps r
      where (queue_name, group_name) = (queue, wanted) and coalesce(
        started_at + duration < statement_timestamp(),
        not conveyor.is_held(queue, job_name) and not exists (select from conveyor.group_pauses_covering(queue, r.job_name, wanted) offset 0))
      for update skip locked) ramp
  ), begun as (
    update conveyor.ramps set started_at = statement_timestamp()
    where ctid = any (array(select ctid from due where started_at is null)))
  delete from conveyor.ramps where ctid = any (array(select ctid from due where started_at is not null));
  -- A group with no bucket has one token, which any bucket has again after two periods.
  delete from conveyor.buckets where ctid = any (array(
    select bucket.ctid from unnest(groups) wanted, conveyor.limit_of_group(queue, wanted), lateral (
      select ctid, counted_at from conveyor.buckets where (queue_name, group_name) = (queue, wanted) offset 0) bucket
    where case when counted_at < statement_timestamp() - make_interval(secs => greatest(2 * period, 30))
               then pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, wanted)) end));
  get diagnostics removed = row_count;
  is_fruitful := removed > page / 4;
end $$;

create function conveyor.sweep_groups(queue text, inout ticket_group text, inout gate_group text, out has_acted boolean)
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set enable_memoize = off
set plan_cache_mode = force_generic_plan set jit = off set lock_timeout = '1s' as $$
declare
  is_fruitful boolean;
begin
  select * into ticket_group, has_acted from conveyor.sweep_tickets(queue, ticket_group);
  select * into gate_group, is_fruitful from conveyor.sweep_gates(queue, gate_group);
  perform conveyor.wake(queue) where has_acted;
  has_acted := has_acted or is_fruitful;
end $$;
revoke execute on function conveyor.sweep_groups from public;
