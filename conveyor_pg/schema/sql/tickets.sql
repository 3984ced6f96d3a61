-- Tickets. A ticket says that one lane of a group may have work, and is its place in the queue's line. A
-- claim deletes the tickets that it serves, and appends new ones for what is left. A group that is
-- paused or full, or whose ordered head cannot start, is left with none, and so costs nothing.
--
-- So whatever can make a group runnable must append a ticket, or a check that a worker will turn into
-- tickets, in its own transaction. Nobody updates a row here, so no open transaction can block anyone. A
-- claim deletes only tickets that it can see, and can then see their jobs too.

create table conveyor.tickets (
  turn       float8 not null default date_part('epoch', clock_timestamp()),  -- The lowest is served first.
  first_id   bigint not null,  -- The lane's jobs are at this id or after it.
  priority   integer not null,
  ordered    boolean not null,  -- The lane is the group's ordered head.
  queue_name text collate "C" not null,
  group_name text collate "C" not null,
  name       text collate "C" not null,
  stride     integer  -- how far apart the ids of its last jobs were, if that is known
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_limit = 2000,
        vacuum_index_cleanup = on, vacuum_truncate = off);
create index tickets_in_turn on conveyor.tickets (queue_name, priority, turn);
create index tickets_by_name on conveyor.tickets (queue_name, name, priority, turn);
create index tickets_by_group on conveyor.tickets (hashtextextended(queue_name || group_name, priority), turn);
alter table conveyor.tickets replica identity full;
comment on table conveyor.tickets is 'conveyor-pg: private; groups that may have work, in the order of their turns';

create table conveyor.group_checks (
  queue_name text collate "C" not null,
  group_name text collate "C" not null,
  due_at     timestamptz not null default statement_timestamp()
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
create index group_checks_due on conveyor.group_checks (queue_name, due_at);
create index group_checks_by_group on conveyor.group_checks (group_name, queue_name, due_at);
alter table conveyor.group_checks replica identity full;
comment on table conveyor.group_checks is 'conveyor-pg: private; groups whose tickets must be issued afresh';

-- A group's tickets of one priority, from a place in the line. The index has a hash, which is quick to compare.
create function conveyor.tickets_of(queue text, wanted text, level integer, since float8)
returns table (location tid, name text, ordered boolean, first_id bigint, turn float8, stride integer)
language sql stable as $$
  select ctid, name, ordered, first_id, turn, stride from conveyor.tickets
  where hashtextextended(queue_name || group_name, priority) = hashtextextended(queue || wanted, level) and turn >= since
    and ((queue_name, group_name, priority) = (queue, wanted, level)) is true
$$;

-- A group's first check at or after a time. The group is written as a range, so that no other index fits.
create function conveyor.first_check(queue text, wanted text, since timestamptz) returns table (due_at timestamptz)
language sql stable as $$
  select due_at from conveyor.group_checks
  where group_name >= wanted and group_name <= wanted and queue_name = queue and due_at >= since
  order by group_name, queue_name, due_at limit 1
$$;

-- The first job of each lane of a group: its ordered head, and the best of each name among the rest.
create function conveyor.lanes_of(queue text, wanted text)
returns table (name text, priority integer, ordered boolean, first_id bigint) language sql stable as $$
  select name, priority, true, id from conveyor.ordered_head(queue, wanted) where state = 'waiting'
  union all
  (with recursive lanes as (
    (select lane, rank, id from conveyor.grouped_jobs
     where (queue_name, stage, group_name) = (queue, 'waiting', wanted) order by lane, rank, id limit 1)
    union all
    select following.* from lanes, lateral (
      select lane, rank, id from conveyor.grouped_jobs j
      where (queue_name, stage, group_name) = (queue, 'waiting', wanted) and j.lane > lanes.lane
      order by lane, rank, id limit 1) following)
  select lane, rank, false, id from lanes)
$$;

-- Asks for a look at one group, or with '__all__' at each that a limit may be keeping back. A queue of
-- '__all__' means every queue. One statement asks for each group only once.
create function conveyor.recheck_groups(queue text, wanted text) returns void language plpgsql
set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  if queue = '__all__' then
    perform conveyor.recheck_groups(known, wanted) from conveyor.known_queues() known;
    return;
  elsif wanted = '__all__' then
    insert into conveyor.group_checks (queue_name, group_name)
    select queue, group_name from conveyor.jobs where state = 'active' and queue_name = queue and (group_name is not null) is true
    union
    (select queue, group_name from conveyor.group_checks where queue_name = queue and due_at > statement_timestamp()
     order by due_at offset 0);
  else
    insert into conveyor.group_checks (queue_name, group_name)
    select queue, wanted where (select due_at from conveyor.first_check(queue, wanted, statement_timestamp()))
                               is distinct from statement_timestamp();
  end if;
  if found then
    perform conveyor.wake(queue);
  end if;
end $$;

-- For groups that time alone will free. The caller holds their locks, so a check that is still to come
-- cannot be used up before it commits.
create function conveyor.recheck_groups_at(queue text, groups text[], times timestamptz[]) returns void
language plpgsql as $$
begin
  insert into conveyor.group_checks (queue_name, group_name, due_at)
  select queue, wanted, min(due) from unnest(groups, times) given (wanted, due)
  where ((select due_at from conveyor.first_check(queue, wanted, statement_timestamp() + '1 microsecond'))
         <= due + '5 ms') is not true
  group by wanted;
end $$;

-- Appends a ticket for each lane of these groups, and returns whether there were any.
--
-- Suppose that a job is added just after this has looked, and that another claim, for which the group is
-- still full, deletes its ticket. The job would be stranded. The group's lock rules that out, and a
-- group whose lock is taken gets a check instead.
create function conveyor.issue_tickets(queue text, groups text[]) returns boolean language plpgsql as $$
declare
  busy constant text[] := array(
    select wanted from unnest(groups) wanted where not pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, wanted)));
begin
  if busy <> '{}' then
    insert into conveyor.group_checks (queue_name, group_name) select queue, unnest(busy);
    perform conveyor.wake(queue);
  end if;
  insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
  select queue, wanted, lanes.* from unnest(groups) wanted, conveyor.lanes_of(queue, wanted) lanes
  where wanted not in (select unnest(busy));
  return found;
end $$;

-- Turns a batch of the checks that are due into tickets, and returns whether it made any.
create function conveyor.run_group_checks(queue text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  groups text[];
begin
  with taken as (
    delete from conveyor.group_checks where ctid = any (array(
      select ctid from conveyor.group_checks where queue_name = queue and due_at <= statement_timestamp()
      order by due_at limit 500 for update skip locked))
    returning group_name)
  select array(select distinct group_name from taken) into groups;
  return conveyor.issue_tickets(queue, groups);
end $$;

-- For jobs that have just completed, which fire no trigger: lets their groups go on, if they were
-- ordered or under a limit. The barrier keeps a limit from being set between this look and the commit.
-- Without it, every group is taken to have a limit. A call that `has_resumed` a group must not take it, as
-- two that did would deadlock when they crossed it at commit.
create function conveyor.release_groups(queue text, ids bigint[], has_resumed boolean) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  is_unsure constant boolean := case
    when has_resumed then true else not pg_try_advisory_xact_lock_shared(conveyor.group_barrier_lock_key(queue)) end;
  groups text[];
  others text[];
begin
  select coalesce(array_agg(group_name) filter (where ordered or is_unsure), '{}'),
         array_agg(group_name) filter (where not (ordered or is_unsure)
                                       and exists (select from conveyor.group_limits where queue_name = queue))
  into groups, others from conveyor.jobs where id = any (ids) and (group_name is not null) is true;
  if others is not null and conveyor.may_be_limited(queue, others) then
    groups := groups || array(
      select wanted from unnest(others) wanted, conveyor.limit_of_group(queue, wanted) where concurrency is not null);
  end if;
  return case when groups = '{}' then false else conveyor.issue_tickets(queue, array(select distinct unnest(groups))) end;
end $$;

revoke execute on function conveyor.run_group_checks, conveyor.release_groups from public;
