-- Choosing and locking the next jobs, in (priority, id) order, at a cost that does not depend on
-- how many jobs are held. Each scan orders by exactly one index's columns, and the caller turns
-- sorting off, so stale statistics cannot change a plan. docs/architecture.md has a diagram.

-- The worker that is claiming, and what it may take.
create type conveyor.claimant as (
  worker   text collate "C",
  queue    text collate "C",
  handled  text[] collate "C",  -- the names that it has handlers for; null means every name
  held     text[] collate "C",  -- the names that are paused
  revision smallint
);

-- Whether a worker may take a job, its name apart. A worker of an earlier release steps over jobs
-- with options that it would not honour, and leaves them for a newer one.
create function conveyor.may_take(who conveyor.claimant, job conveyor.jobs) returns boolean language sql immutable as $$
  select (job.min_revision > who.revision) is not true
$$;

-- A name's head is its first waiting job.
create type conveyor.head as (priority integer, id bigint, name text collate "C");

-- Finds every head, with one probe of jobs_waiting_by_name for each name.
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

-- The heads that may run, best first. The anti-join with the pause table runs over names, and never
-- over a held backlog. `gated` names are left out too, as admission.sql deals with them.
create function conveyor.runnable_heads(queue text, handled text[], gated text[]) returns conveyor.head[]
language plpgsql as $$
begin
  return array(
    select h from conveyor.waiting_heads(queue) h
    where h.name not in (select * from conveyor.held_names(queue))
      and h.name <> all (gated) and (handled is null or h.name = any (handled))
    order by h.priority, h.id);
end $$;

-- Merges the names lazily: take the best head, put that name's next job in its sorted place, and
-- repeat until enough are locked. It locks only what it returns.
create function conveyor.lock_by_name(who conveyor.claimant, heads conveyor.head[], wanted integer, taken tid[])
returns tid[] language plpgsql as $$
begin
  return array(
    with recursive merged (rest) as (
      select heads
      union all
      select coalesce((
        select rest[2:width_bucket(successor, rest)] || successor || rest[width_bucket(successor, rest) + 1:]
        from (select (priority, id, name)::conveyor.head as successor from conveyor.jobs
              where queue_name = who.queue and state = 'waiting'
                and (name, priority, id) > ((rest[1]).name, (rest[1]).priority, (rest[1]).id)
              order by name, priority, id limit 1) following
        where (successor).name = (rest[1]).name), rest[2:])
      from merged where cardinality(rest) > 0)
    select locked.ctid from merged, lateral (
      select ctid from conveyor.jobs j
      where id = (rest[1]).id and (state = 'waiting' and queue_name = who.queue and name = (rest[1]).name
                                   and conveyor.may_take(who, j) and ctid <> all (taken)) is true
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
  who conveyor.claimant, gated text[], slots integer, last_priority integer, last_id bigint
) returns tid[] language plpgsql as $$
declare
  queue constant text := who.queue;
  excludes_names constant boolean := who.handled is not null or who.held <> '{}' or gated <> '{}';
  heads conveyor.head[];
  taken tid[] := '{}';
begin
  if last_id is not null and not excludes_names then  -- This is the usual claim.
    taken := array(
      select ctid from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and conveyor.may_take(who, j)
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
      select ctid from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and (conveyor.may_take(who, j) and ctid <> all (taken)) is true
      order by priority, id limit slots - cardinality(taken) for update skip locked);
  end if;

  if last_id is null or (select priority from conveyor.first_before(queue, last_priority)) is not null then
    heads := conveyor.runnable_heads(queue, who.handled, gated);
    if cardinality(heads) = 0 then
      return taken;
    end if;
    last_priority := (heads[1]).priority;
    last_id := (heads[1]).id - 1;
  end if;

  -- Read a bounded stretch of jobs_waiting. Only if that falls short, merge the names.
  taken := array(
    select locked.ctid
    from (select ctid, name from conveyor.jobs
          where queue_name = queue and state = 'waiting'
            and (priority, id) > (last_priority, last_id) and priority <= last_priority
          order by priority, id limit slots + least(100 * slots, 5000)) candidate,
    lateral (select ctid from conveyor.jobs j
             where ctid = candidate.ctid
               and (state = 'waiting' and queue_name = queue and name = candidate.name and conveyor.may_take(who, j)) is true
             for update skip locked) locked
    where candidate.name <> all (who.held) and candidate.name <> all (gated)
      and (who.handled is null or candidate.name = any (who.handled))
    limit slots);
  if cardinality(taken) = slots then
    return taken;
  end if;
  return taken || conveyor.lock_by_name(
    who, coalesce(heads, conveyor.runnable_heads(queue, who.handled, gated)), slots - cardinality(taken), taken);
end $$;
