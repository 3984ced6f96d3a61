-- Choosing and locking the next jobs, in (priority, id) order, at a cost that does not depend on
-- how many jobs are held. Each scan orders by exactly one index's columns, and the caller turns
-- sorting off, so stale statistics cannot change a plan. The architecture page has a diagram.

-- The worker that is claiming, and what it may take.
create type conveyor.claimant as (
  worker   text collate "C",
  queue    text collate "C",
  handled  text[] collate "C",  -- the names that it has handlers for; null means every name
  held     text[] collate "C",  -- the names that are paused, up to a number that suits the claim's size
  revision smallint,
  skips_last_stalls boolean,    -- its process is already running a job that is on its last stall
  has_more_held boolean,        -- `held` is incomplete, so any other name must be looked up
  job_options jsonb,            -- from its definitions, by name
  batches  jsonb,               -- [size, wait] for each name, or '__all__', that has a batch handler
  is_lifo  boolean,
  is_filling boolean            -- true while it fills a batch, which no job joins for its last retry
);

-- Whether a worker may take a job, its name apart. A worker of an earlier release steps over jobs
-- with options that it would not honour, and leaves them for a newer one.
create function conveyor.may_take(who conveyor.claimant, job conveyor.jobs) returns boolean language sql as $$
  select (job.min_revision > who.revision) is not true and (job.expires_at is null or job.expires_at > clock_timestamp())
     and not (who.skips_last_stalls and job.stalls > 0 and job.stalls >= job.max_stalls - 1)
     and (who.is_filling and job.attempt >= greatest(1, job.max_attempts - 1)) is not true
$$;

create function conveyor.is_held_for(who conveyor.claimant, name text) returns boolean language sql stable as $$
  select name = any (who.held) or '__all__' = any (who.held) or who.has_more_held and conveyor.is_held(who.queue, name)
$$;

create function conveyor.takes_name(who conveyor.claimant, name text) returns boolean language sql stable as $$
  select (who.handled is null or name = any (who.handled)) and not conveyor.is_held_for(who, name)
$$;

-- A name's head is its first waiting job. `room` is how many of that name may start, if it is limited.
create type conveyor.head as (priority integer, id bigint, name text collate "C", room integer);

-- Finds every head, with one probe of jobs_by_name for each name. A name whose waiting jobs all have
-- a group gets a head with no priority.
create function conveyor.waiting_heads(queue text) returns setof conveyor.head language sql stable as $$
  with recursive heads as (
    (select priority, id, name::text, group_name from conveyor.jobs j
     where queue_name = queue and state = 'waiting' order by j.name, num_nonnulls(group_name), priority, id limit 1)
    union all
    select following.* from heads, lateral (
      select priority, id, name::text, group_name from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and j.name > heads.name
      order by j.name, num_nonnulls(group_name), priority, id limit 1) following)
  select case when group_name is null then priority end, id, name, null::integer from heads
$$;

-- The heads that may run, best first. The anti-join with the pause table runs over names, and never
-- over a held backlog. `gated` names are left out too, as admission.sql deals with them.
create function conveyor.runnable_heads(queue text, handled text[], gated text[]) returns conveyor.head[]
language plpgsql as $$
begin
  return array(
    select h from conveyor.waiting_heads(queue) h
    where h.priority is not null and h.name not in (select * from conveyor.held_names(queue))
      and h.name not in (select unnest(gated)) and (handled is null or h.name in (select unnest(handled)))
    order by h.priority, h.id);
end $$;

-- Whether any waiting job has a name that the worker may take, or null if the queue has many names. It finds
-- each name from its last job, as dead entries lie before the first.
create function conveyor.has_runnable_name(who conveyor.claimant, gated text[]) returns boolean language plpgsql as $$
declare
  few constant integer := 16;
begin
  return (
    with recursive names (name) as (
      (select name::text from conveyor.jobs j where queue_name = who.queue and state = 'waiting'
       order by j.name desc, num_nonnulls(group_name) desc, priority desc, id desc limit 1)
      union all
      select earlier.* from names, lateral (
        select name::text from conveyor.jobs j where queue_name = who.queue and state = 'waiting' and j.name < names.name
        order by j.name desc, num_nonnulls(group_name) desc, priority desc, id desc limit 1) earlier)
    select case when count(*) < few then bool_or(conveyor.takes_name(who, name) and name <> all (gated)) is true end
    from (select name from names limit few) some_names);
end $$;

-- Where a job stands among those of its priority, lowest first. In a head or a candidate, this is its `id`.
create function conveyor.place_for(who conveyor.claimant, id bigint) returns bigint language sql immutable
  return case when who.is_lifo then -id else id end;

-- The job of the same name that follows a head, in the worker's order.
create function conveyor.head_after(who conveyor.claimant, last conveyor.head) returns table (priority integer, id bigint)
language sql stable as $$
  (select priority, id from conveyor.jobs
   where not who.is_lifo and (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', last.name, 0)
     and (priority, id) > (last.priority, last.id)
   order by priority, id limit 1)
  union all
  (select newest.priority, -newest.id
   from (select last.priority, -last.id
         union all
         (select priority, 9223372036854775807 from conveyor.jobs
          where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', last.name, 0)
            and priority > last.priority
          order by priority, id limit 1)) levels (level, below),
   lateral (select priority, id from conveyor.jobs
            where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', last.name, 0)
              and priority >= level and priority <= level and id < below
            order by priority desc, id desc limit 1) newest
   where who.is_lifo limit 1)
$$;

-- The first job of a head's name that has not expired. Jobs tend to expire in the order that they were added,
-- so it finds the end of a long run of them by bisection. Any that it misses are found once the run is cancelled.
create function conveyor.live_head(queue text, inout head conveyor.head) language plpgsql stable as $$
declare
  few constant integer := 100;
  job record;
  seen integer;
  low bigint;
  high bigint;
  live bigint;
begin
  for level in 1 .. 20 loop
    seen := 0;
    for job in
      select priority, id, expires_at from conveyor.jobs
      where (queue_name, state, name, num_nonnulls(group_name)) = (queue, 'waiting', head.name, 0)
        and (priority, id) >= (head.priority, head.id)
      order by priority, id limit few
    loop
      head := (job.priority, job.id, head.name, head.room);
      if not conveyor.is_expired('waiting', job.expires_at) then
        return;
      end if;
      seen := seen + 1;
    end loop;
    exit when seen < few;
    low := head.id;
    high := (select max(id) from conveyor.jobs) + 1;
    while high - low > 1 loop
      select id, expires_at into job from conveyor.jobs
      where (queue_name, state, name, num_nonnulls(group_name)) = (queue, 'waiting', head.name, 0)
        and priority >= head.priority and priority <= head.priority and id >= low + (high - low) / 2
      order by priority, id limit 1;
      if conveyor.is_expired('waiting', job.expires_at) then
        low := job.id;
      else
        high := low + (high - low) / 2;
        live := coalesce(job.id, live);
      end if;
    end loop;
    head.id := coalesce(live, 9223372036854775807);
    if live is not null then
      return;
    end if;
  end loop;
  head := null;
end $$;

-- Merges the names lazily: take the best head, put that name's next job in its sorted place, and
-- repeat until enough are locked. It locks only what it returns.
create function conveyor.lock_by_name(who conveyor.claimant, heads conveyor.head[], wanted integer, taken tid[])
returns tid[] language plpgsql as $$
declare
  most_steps integer;
begin
  if conveyor.has_expired_backlog() then
    heads := array(select live from unnest(heads) head, conveyor.live_head(who.queue, head) live where live.id is not null order by 1);
    most_steps := 2 * wanted + 500;
  end if;
  if who.is_lifo then
    heads := array(
      select (newest.priority, newest.id, name, room)::conveyor.head from unnest(heads) oldest,
      conveyor.head_after(who, (oldest.priority, -9223372036854775807, name, room)::conveyor.head) newest order by 1);
  elsif cardinality(heads) = 1 and most_steps is null then  -- There is nothing to merge.
    return array(
      select ctid from conveyor.jobs j
      where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', (heads[1]).name, 0)
        and (priority, id) >= ((heads[1]).priority, (heads[1]).id) and (conveyor.may_take(who, j) and ctid <> all (taken)) is true
      order by priority, id limit least(wanted, (heads[1]).room) for update skip locked);
  end if;
  return array(
    with recursive merged (rest, last_locked) as (
      select heads, null::tid
      union all
      select coalesce((
        select rest[2:width_bucket(successor, rest)] || successor || rest[width_bucket(successor, rest) + 1:]
        from (select (priority, id, (rest[1]).name, (rest[1]).room - (locked.ctid is not null)::integer)::conveyor.head
              from conveyor.head_after(who, rest[1]) limit 1) following (successor)
        where (successor).room is distinct from 0
      ), rest[2:]), locked.ctid
      from merged left join lateral (
        select ctid from conveyor.jobs j
        where id = abs((rest[1]).id) and (state = 'waiting' and queue_name = who.queue and name = (rest[1]).name
                                          and group_name is null and conveyor.may_take(who, j) and ctid <> all (taken)) is true
        for update skip locked) locked on true
      where cardinality(rest) > 0)
    select last_locked from (select last_locked from merged limit most_steps) steps where last_locked is not null limit wanted);
end $$;

-- For a claim of one name alone, which jobs_by_name has in order.
create function conveyor.lock_of_name(
  who conveyor.claimant, slots integer, last_priority integer, last_id bigint, reach bigint default null
) returns tid[] language plpgsql as $$
declare
  wanted constant text := who.handled[1];
  taken tid[] := '{}';
begin
  if last_id is not null then
    taken := array(
      select ctid from conveyor.jobs j
      where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', wanted, 0)
        and priority >= last_priority and priority <= last_priority and conveyor.may_take(who, j)
        and id > last_id and id <= coalesce(last_id + reach, 9223372036854775807)
        and (select id from conveyor.jobs
             where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', wanted, 0)
               and priority < last_priority
             order by priority, id limit 1) is null
      order by priority, id limit slots for update skip locked);
  end if;
  if cardinality(taken) < slots and reach is not null then
    return conveyor.lock_of_name(who, slots, last_priority, last_id);
  elsif cardinality(taken) < slots then
    taken := taken || array(
      select ctid from conveyor.jobs j
      where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', wanted, 0)
        and (conveyor.may_take(who, j) and ctid <> all (taken)) is true
      order by priority, id limit slots - cardinality(taken) for update skip locked);
  end if;
  return taken;
end $$;

-- Reads a bounded stretch of jobs_ungrouped, from just after one key and up to a priority, and locks
-- the jobs that the worker may take.
create function conveyor.lock_stretch(
  who conveyor.claimant, gated text[], after_priority integer, after_id bigint, worst_priority integer,
  wanted integer, taken tid[]
) returns tid[] language plpgsql as $$
begin
  return array(
    select locked.ctid
    from (select ctid, name from conveyor.jobs
          where queue_name = who.queue and state = 'waiting' and group_name is null
            and (priority, id) > (after_priority, after_id) and priority <= worst_priority
          order by priority, id limit wanted + least(100 * wanted, 5000)) candidate,
    lateral (select ctid from conveyor.jobs j
             where ctid = candidate.ctid
               and (state = 'waiting' and queue_name = who.queue and name = candidate.name
                    and group_name is null and conveyor.may_take(who, j) and ctid <> all (taken)) is true
             for update skip locked) locked
    where candidate.name not in (select unnest(who.held || gated))
      and (who.handled is null or candidate.name = any (who.handled))
      and not (who.has_more_held and conveyor.is_held(who.queue, candidate.name))
    limit wanted);
end $$;

-- The first waiting job of a better priority, if there is one.
create function conveyor.first_before(queue text, worse bigint) returns table (priority integer)
language sql stable as $$
  select priority from conveyor.jobs
  where queue_name = queue and state = 'waiting' and group_name is null and priority < worse
  order by priority, id limit 1
$$;

-- Whether the worker could take a job of a better priority. The answer is exact if there are few such
-- jobs, or few names. With many of both it looks only at the two ends, where new jobs arrive, and
-- leaves any that has come back in between for the next claim from the head.
create function conveyor.can_take_better(who conveyor.claimant, gated text[], worse integer) returns boolean
language plpgsql as $$
declare
  few constant integer := 32;
  seen integer;
  is_found boolean;
begin
  select count(*), bool_or(conveyor.takes_name(who, name) and name <> all (gated)) into seen, is_found
  from (select name from conveyor.jobs
        where queue_name = who.queue and state = 'waiting' and group_name is null and priority < worse
        order by priority, id limit few) oldest;
  if is_found is not true and seen = few then
    select count(*), bool_or(priority < worse and conveyor.takes_name(who, name) and name <> all (gated))
    into seen, is_found from (select * from conveyor.waiting_heads(who.queue) limit few) heads;
  end if;
  if is_found is not true and seen = few then
    select bool_or(conveyor.takes_name(who, name) and name <> all (gated)) into is_found
    from (select name from conveyor.jobs
          where queue_name = who.queue and state = 'waiting' and group_name is null and priority < worse
          order by priority desc, id desc limit few) newest;
  end if;
  return is_found is true;
end $$;

-- (last_priority, last_id) is the worker's cursor, the last key that it claimed. Starting there
-- skips the dead index entries that an old transaction keeps alive, and any held jobs ahead. The
-- cursor is trusted within its own priority only, so it can reorder equals and nothing else. That
-- priority is written as a range, so that no other index fits.
--
-- Whatever the cursor does not supply comes from the head, so a short batch means that nothing else can run.
--
-- An index scan checks every entry to the end of its page, unless a bound stops it. So the worker guesses
-- `reach`, how far past the cursor the ids that it wants lie. If that is too little, the scan is made again.
create function conveyor.lock_next_jobs(
  who conveyor.claimant, gated text[], slots integer, last_priority integer, last_id bigint, reach bigint default null
) returns tid[] language plpgsql as $$
declare
  heads conveyor.head[];
  taken tid[] := '{}';
  has_runnable boolean;
begin
  if conveyor.has_expired_backlog() then
    return conveyor.lock_by_name(who, conveyor.runnable_heads(who.queue, who.handled, gated), slots, taken);
  elsif who.handled is null and who.held = '{}' and gated = '{}' and not who.is_lifo then
    if last_id is not null then  -- This is the usual claim.
      taken := array(
        select ctid from conveyor.jobs j
        where queue_name = who.queue and state = 'waiting' and group_name is null and conveyor.may_take(who, j)
          and priority >= last_priority and priority <= last_priority
          and id > last_id and id <= coalesce(last_id + reach, 9223372036854775807)
          and (select priority from conveyor.first_before(who.queue, last_priority)) is null
        order by priority, id limit slots for update skip locked);
      if cardinality(taken) = slots then
        return taken;
      elsif reach is not null then
        return conveyor.lock_next_jobs(who, gated, slots, last_priority, last_id);
      end if;
    end if;
    return taken || array(
      select ctid from conveyor.jobs j
      where queue_name = who.queue and state = 'waiting' and group_name is null
        and (conveyor.may_take(who, j) and ctid <> all (taken)) is true
      order by priority, id limit slots - cardinality(taken) for update skip locked);
  elsif who.is_lifo then
    return conveyor.lock_newest(who, gated, slots, last_priority, last_id);
  elsif cardinality(who.handled) <= 1 then
    return case when who.handled <@ gated or conveyor.is_held_for(who, who.handled[1]) then '{}'
                else conveyor.lock_of_name(who, slots, last_priority, last_id, reach) end;
  end if;

  -- Some names must be stepped over. Each way of doing so costs more than the one before.
  if gated <> '{}' then  -- The cursor is likely to lie in a gated name's backlog.
    has_runnable := conveyor.has_runnable_name(who, gated);
  end if;
  if has_runnable is not false and last_id is not null and not conveyor.can_take_better(who, gated, last_priority) then
    taken := conveyor.lock_stretch(who, gated, last_priority, last_id, last_priority, slots, taken);
  end if;
  if cardinality(taken) = slots then
    return taken;
  elsif gated = '{}' then
    has_runnable := conveyor.has_runnable_name(who, gated);
  end if;
  if has_runnable is null then
    taken := taken || conveyor.lock_stretch(who, gated, -2147483648, -1, 2147483647, slots - cardinality(taken), taken);
  end if;
  if cardinality(taken) < slots and has_runnable is not false then
    heads := conveyor.runnable_heads(who.queue, who.handled, gated);
  end if;
  if cardinality(heads) > 1 then
    taken := taken || conveyor.lock_stretch(
      who, gated, (heads[1]).priority, (heads[1]).id - 1, 2147483647, slots - cardinality(taken), taken);
  end if;
  if cardinality(heads) > 0 and cardinality(taken) < slots then
    taken := taken || conveyor.lock_by_name(who, heads, slots - cardinality(taken), taken);
  end if;
  return taken;
end $$;
