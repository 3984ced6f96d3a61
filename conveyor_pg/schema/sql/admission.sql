-- Admission: the one mechanism under limits, ramps and canaries. A queue that has none of them never
-- comes here. One that does claims under a lock of its own, so that counts and tokens are exact.
--
-- A limit that is not reached costs a claim nothing but a look at the names that it takes. A name
-- that has run out of room is remembered as throttled. Its backlog is then stepped over like a paused
-- one, and each claim looks at its gate.

-- Only a claim that holds the admission lock writes these two tables.
create table conveyor.throttled_names (
  queue_name text collate "C" primary key,
  names      text[] collate "C" not null
) with (fillfactor = 20);
comment on table conveyor.throttled_names is 'conveyor-pg: private; the names whose limits are reached';

create type conveyor.candidate as (priority integer, id bigint, name text collate "C", location tid);

-- A worker that a queue's limit has turned away, with the jobs that it would have taken. Workers
-- that cannot run those jobs leave room for them.
create table conveyor.limit_waiters (
  queue_name text collate "C",
  worker_id  text collate "C",
  jobs       conveyor.candidate[] not null,
  expires_at timestamptz not null,
  primary key (queue_name, worker_id)
) with (fillfactor = 20);
comment on table conveyor.limit_waiters is 'conveyor-pg: private; workers that wait for room under a limit';

-- Starts the clock of each ramp whose jobs are no longer paused, and removes those that are over.
create function conveyor.advance_ramps(who conveyor.claimant, moment timestamptz) returns void language plpgsql as $$
begin
  with due as (
    select ctid, started_at from conveyor.ramps
    where (queue_name, group_name) = (who.queue, '__all__')
      and coalesce(started_at + duration < moment, not conveyor.is_held_for(who, job_name))
    for update skip locked
  ), begun as (
    update conveyor.ramps set started_at = moment
    where ctid = any (array(select ctid from due where started_at is null)))
  delete from conveyor.ramps where ctid = any (array(select ctid from due where started_at is not null));
end $$;

-- Locks the jobs that could start, and returns them best first: the next of the names that have no
-- gate here, as many of each gated name as it has room for, and the canaries.
create function conveyor.lock_candidates(
  who conveyor.claimant, gates conveyor.gate[], wanted integer, last_priority integer, last_id bigint
) returns conveyor.candidate[] language plpgsql as $$
declare
  locked tid[] := '{}';
begin
  if '__all__' <> all (who.held) then
    locked := conveyor.lock_next_jobs(who, array(select job_name from unnest(gates)), wanted, last_priority, last_id);
    if gates <> '{}' then
      locked := locked || conveyor.lock_by_name(who, array(
        select (priority, id, job_name, allowance)::conveyor.head from unnest(gates), lateral (
          select priority, id, group_name from conveyor.jobs
          where queue_name = who.queue and state = 'waiting' and name >= job_name and name <= job_name
          order by name, num_nonnulls(group_name), priority, id limit 1) first
        where allowance > 0 and first.group_name is null order by priority, id limit wanted + 100), wanted, '{}');
    end if;
  end if;
  if who.held <> '{}' then
    -- A worker gives back all but one of the jobs on their last stall, and that would waste their passes.
    locked := locked || array(
      select distinct on (case when not is_on_last_stall then canary.id end) canary.ctid
      from conveyor.canaries pass, lateral (
        select ctid, id, stalls > 0 and stalls >= max_stalls - 1 as is_on_last_stall from conveyor.jobs j
        where id = pass.job_id
          and (state = 'waiting' and group_name is null and conveyor.may_take(who, j)
               and (who.handled is null or name = any (who.handled))
               and conveyor.is_held_only_by(who.queue, name, pause_queue, pause_name, pause_hold)) is true
        for update skip locked) canary
      where pass.queue_name = who.queue);
  end if;
  return array(
    select (priority, conveyor.place_for(who, id), name, ctid)::conveyor.candidate from conveyor.jobs
    where ctid = any (locked) order by 1);
end $$;

-- Whether the queue's workers differ in the names that they take, and so must share its limit.
create function conveyor.has_choosy_workers(queue text, moment timestamptz) returns boolean language plpgsql stable as $$
begin
  return exists (select from conveyor.served_queues
                 where queue_name = queue and job_names is not null and expires_at > moment);
end $$;

-- Of the jobs that a worker is ready to start, returns how many the queue's limit has room for, once
-- room is left for better jobs that only other workers can run. It notes what this worker must wait for,
-- and says within how many seconds it must ask again.
create function conveyor.share_room(
  who conveyor.claimant, waiter text, ready conveyor.candidate[], room integer, out share integer, out wait float8
) language plpgsql as $$
declare
  refused conveyor.candidate[];
begin
  select count(*) filter (where is_ours) into share from (
    select priority, id, true as is_ours from unnest(ready)
    union all
    select priority, id, false from conveyor.limit_waiters, unnest(jobs)
    where queue_name = who.queue and expires_at > clock_timestamp() and name <> all (who.handled)
    order by priority, id limit room) best;
  refused := ready[share + 1:];
  delete from conveyor.limit_waiters
  where queue_name = who.queue and (expires_at < clock_timestamp() or worker_id = waiter and refused = '{}');
  -- The note lapses soon, so that a worker which has frozen or closed keeps no room for long.
  insert into conveyor.limit_waiters
  select who.queue, waiter, refused, clock_timestamp() + '1.5 s' where refused <> '{}'
  on conflict (queue_name, worker_id) do update set jobs = excluded.jobs, expires_at = excluded.expires_at;
  if share < least(room, cardinality(ready)) then  -- It has left room for another worker, which may not use it all.
    perform conveyor.wake(who.queue);
    wait := 0.05;
  elsif refused <> '{}' then  -- It must renew its note.
    wait := 1;
  end if;
end $$;

-- Like lock_next_jobs, for jobs up to the priority `worst`. `taken` is null if another worker is admitting,
-- and `wait` is the seconds until it is worth asking again, if that is known.
create function conveyor.admit_jobs(
  who conveyor.claimant, slots integer, last_priority integer, last_id bigint, worst bigint,
  out taken tid[], out started timestamptz, out wait float8
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  queue constant text := who.queue;
  queue_gate conveyor.gate[];
  room integer;
  is_shared boolean;
  throttled text[];
  watched text[];  -- the names whose gates are looked at before any job is chosen
  watched_gates conveyor.gate[];
  gates conveyor.gate[] := '{}';
  candidates conveyor.candidate[];
  ready conveyor.candidate[] := '{}';
  overflowing text[];
  share integer;
  share_wait float8;
  full_names text[];
begin
  if not pg_try_advisory_xact_lock(conveyor.admission_lock_key(queue)) then
    return;
  end if;
  started := clock_timestamp();
  perform conveyor.advance_ramps(who, started)
  where exists (select from conveyor.ramps where (queue_name, group_name) = (queue, '__all__'));
  queue_gate := conveyor.gates(queue, '{__all__}', started);
  room := (queue_gate[1]).allowance;
  is_shared := room is not null and conveyor.has_choosy_workers(queue, started);
  -- A worker that shares the room must know what it would take, even if it may take nothing now. It
  -- looks ahead by the most that the limit can ever let start at once.
  slots := least(slots, room + case when not is_shared then 0 else (
    select least(concurrency, 1 + 0.04 * per_second * period) from conveyor.limits
    where (queue_name, job_name) = (queue, '__all__')) end);
  throttled := coalesce((select names from conveyor.throttled_names where queue_name = queue), '{}');
  watched := array(select name from unnest(throttled) name where conveyor.takes_name(who, name) and slots > 0);

  -- A name that turns out to have too little room is watched in the next round. In the last, every
  -- limited name is, so nothing can overflow.
  for round in 1 .. case when slots > 0 then 3 else 0 end loop
    watched_gates := conveyor.gates(queue, watched, started);
    candidates := conveyor.lock_candidates(who, watched_gates, slots, last_priority, last_id);
    gates := watched_gates || conveyor.gates(
      queue, array(select name from unnest(candidates) except select unnest(watched)), started);
    select coalesce(array_agg(job order by job) filter (where fits), '{}'),
           array_agg((job).name) filter (where not fits and not conveyor.is_held_for(who, (job).name))
    into ready, overflowing
    from (select job, (row_number() over of_name - 1 <= max(allowance) over (partition by name)) is not false as fits
          from (select null::conveyor.candidate, job_name, allowance from unnest(gates)
                union all select job, job.name, null from unnest(candidates) job) listed (job, name, allowance)
          window of_name as (partition by name order by job nulls first)) judged
    where (job).id is not null and (job).priority <= worst;
    exit when overflowing is null;
    watched := array(
      select unnest(watched || overflowing)
      union
      select job_name from (select job_name from conveyor.limits where queue_name = queue
                            union all select job_name from conveyor.ramps
                                      where (queue_name, group_name) = (queue, '__all__')) limited
      where round = 2 and job_name <> '__all__' and conveyor.takes_name(who, job_name));
  end loop;
  ready := ready[:slots];
  started := clock_timestamp();  -- after the end of every job that has made room for these

  share := cardinality(ready);
  if is_shared then
    select * into share, share_wait from conveyor.share_room(who, who.worker, ready, room);
  end if;
  taken := array(select location from unnest(ready[:share]));
  if who.held <> '{}' then
    perform conveyor.spend_passes(array(select abs(id) from unnest(ready[:share])));
  end if;
  select * into full_names, wait
  from conveyor.charge_gates(queue, queue_gate || gates, array(select name from unnest(ready[:share])), null, started);
  wait := least(wait, share_wait);

  full_names := array(select unnest(throttled) except select unnest(watched) union select unnest(full_names) order by 1);
  if full_names <> throttled then
    insert into conveyor.throttled_names values (queue, full_names)
    on conflict (queue_name) do update set names = excluded.names;
  end if;
end $$;
revoke execute on function conveyor.admit_jobs from public;
