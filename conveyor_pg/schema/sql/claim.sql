-- Choosing and locking the next jobs, in (priority, id) order, at a cost that does not depend on
-- how many jobs are held. Each scan orders by exactly one index's columns, and the caller turns
-- sorting off, so stale statistics cannot change a plan.

create type conveyor.head as (priority integer, id bigint, name text collate "C");

-- The first waiting job of each name: one probe of jobs_waiting_by_name for each name.
create function conveyor.waiting_heads(queue text) returns setof conveyor.head language sql stable as $$
  with recursive heads as (
    (select priority, id, name::text from conveyor.jobs j
     where queue_name = queue and state = 'waiting' order by j.name, priority, id limit 1)
    union all
    select following.* from heads, lateral (
      select priority, id, name::text from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and j.name > heads.name
      order by j.name, priority, id limit 1) following)
  select * from heads
$$;

-- The anti-join with the pause table. It runs over names, never over a held backlog.
create function conveyor.runnable_heads(queue text, handled text[], gated text[]) returns conveyor.head[]
language plpgsql as $$
begin
  return array(
    select h from conveyor.waiting_heads(queue) h
    where h.name not in (select job_name from conveyor.active_pauses
                         where queue_name in (queue, '__all__'))
      and h.name <> all (gated) and (handled is null or h.name = any (handled))
    order by h.priority, h.id);
end $$;

-- Merges the names lazily: take the best head, put that name's next job in its sorted place, and
-- repeat until enough are locked. It locks only what it returns.
create function conveyor.lock_by_name(queue text, heads conveyor.head[], wanted integer, taken tid[])
returns tid[] language plpgsql as $$
begin
  return array(
    with recursive merged (rest) as (
      select heads
      union all
      select coalesce((
        select rest[2:width_bucket(successor, rest)] || successor || rest[width_bucket(successor, rest) + 1:]
        from (select (priority, id, name)::conveyor.head as successor from conveyor.jobs
              where queue_name = queue and state = 'waiting'
                and (name, priority, id) > ((rest[1]).name, (rest[1]).priority, (rest[1]).id)
              order by name, priority, id limit 1) following
        where (successor).name = (rest[1]).name), rest[2:])
      from merged where cardinality(rest) > 0)
    select locked.ctid from merged, lateral (
      select ctid from conveyor.jobs
      where id = (rest[1]).id and (state = 'waiting' and queue_name = queue and name = (rest[1]).name
                                   and ctid <> all (taken)) is true
      for update skip locked) locked
    limit wanted);
end $$;

-- The first waiting job of a better priority, if there is one.
create function conveyor.first_before(queue text, worse integer) returns table (priority integer)
language sql stable as $$
  select priority from conveyor.jobs where queue_name = queue and state = 'waiting' and priority < worse
  order by priority, id limit 1
$$;

-- (last_priority, last_id) is the worker's cursor, the last key that it claimed. Starting there
-- skips the dead index entries that an old transaction keeps alive, and any held jobs ahead. The
-- cursor is trusted within its own priority only, so it can reorder equals and nothing else. That
-- priority is written as a range, so that no other index fits.
create function conveyor.lock_next_jobs(
  queue text, handled text[], held text[], gated text[], slots integer,
  last_priority integer, last_id bigint
) returns tid[] language plpgsql as $$
declare
  excludes_names constant boolean := handled is not null or held <> '{}' or gated <> '{}';
  heads conveyor.head[];
  taken tid[] := '{}';
begin
  if last_id is not null and not excludes_names then  -- the usual claim, in one statement
    taken := array(
      select ctid from conveyor.jobs
      where queue_name = queue and state = 'waiting'
        and (priority, id) > (last_priority, last_id) and priority <= last_priority
        and (select priority from conveyor.first_before(queue, last_priority)) is null
      order by priority, id limit slots for update skip locked);
    if cardinality(taken) = slots then
      return taken;
    end if;
  end if;
  -- Whatever is still wanted comes from the true head, so a short batch means that nothing else can run.
  if not excludes_names then
    return taken || array(
      select ctid from conveyor.jobs
      where queue_name = queue and state = 'waiting' and (ctid <> all (taken)) is true
      order by priority, id limit slots - cardinality(taken) for update skip locked);
  end if;

  if last_id is null or (select priority from conveyor.first_before(queue, last_priority)) is not null then
    heads := conveyor.runnable_heads(queue, handled, gated);
    if cardinality(heads) = 0 then
      return taken;
    end if;
    last_priority := (heads[1]).priority;
    last_id := (heads[1]).id - 1;
  end if;

  -- A bounded stretch of jobs_waiting, and only if that falls short, the merge by name.
  taken := array(
    select locked.ctid
    from (select ctid, name from conveyor.jobs
          where queue_name = queue and state = 'waiting'
            and (priority, id) > (last_priority, last_id) and priority <= last_priority
          order by priority, id limit slots + least(100 * slots, 5000)) candidate,
    lateral (select ctid from conveyor.jobs
             where ctid = candidate.ctid
               and (state = 'waiting' and queue_name = queue and name = candidate.name) is true
             for update skip locked) locked
    where candidate.name <> all (held) and candidate.name <> all (gated)
      and (handled is null or candidate.name = any (handled))
    limit slots);
  if cardinality(taken) = slots then
    return taken;
  end if;
  return taken || conveyor.lock_by_name(
    queue, coalesce(heads, conveyor.runnable_heads(queue, handled, gated)), slots - cardinality(taken), taken);
end $$;
