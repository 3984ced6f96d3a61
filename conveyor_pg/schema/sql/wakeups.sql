-- Wake-ups. A commit that notifies holds a cluster-wide lock until its WAL is flushed, so a producer
-- notifies only when a worker is asleep. A sleeping worker says so by holding its queue's sleep lock.
-- A producer that gets the lock shared keeps it until it commits, so no worker can fall asleep
-- without seeing that producer's job.

-- Notifies a queue's workers if one is asleep, and returns whether it did.
create function conveyor.wake(queue text) returns boolean language plpgsql as $$
begin
  -- PREPARE TRANSACTION refuses a transaction that has notified.
  if current_setting('conveyor_pg.notify', true) = 'off'
     or pg_try_advisory_xact_lock_shared(conveyor.sleep_lock_class(), hashtext(queue)) then
    return false;
  end if;
  perform pg_notify('conveyor', 'jobs:' || queue);
  return true;
end $$;

create function conveyor.wake_workers() returns trigger language plpgsql as $$
declare
  notified constant boolean := conveyor.wake(new.queue_name);  -- cheaper than PERFORM
begin
  return null;
end $$;

create function conveyor.remember_queue(queue text) returns boolean language plpgsql as $$
begin
  return set_config('conveyor_pg.woke', 'conveyor' || queue, true) <> '';
end $$;

-- The WHEN clause remembers the last queue of this transaction, so a bulk insert fires it once. The server
-- parses every WHEN clause again for each statement, so all of ours are as short as they can be.
create constraint trigger wake_on_insert after insert on conveyor.jobs
  deferrable initially deferred for each row
  when (current_setting('conveyor_pg.woke', true) is distinct from 'conveyor' || new.queue_name
        and conveyor.remember_queue(new.queue_name))
  execute function conveyor.wake_workers();

-- Called for a worker that is about to sleep, on a connection with a session of its own. Returns true
-- if this session now holds the lock, and false if another does, which serves as well. Returns null
-- if a producer is committing, and must then be called again.
create function conveyor.take_sleep_lock(queue text) returns boolean language plpgsql as $$
begin
  return case
    when pg_try_advisory_lock(conveyor.sleep_lock_class(), hashtext(queue)) then true
    when not pg_try_advisory_xact_lock_shared(conveyor.sleep_lock_class(), hashtext(queue)) then false
  end;
end $$;

-- Lets go of the lock, and tells the other sleeping workers that one of them must take it.
create function conveyor.hand_over_sleep_lock(queue text) returns void language plpgsql as $$
begin
  perform pg_advisory_unlock(conveyor.sleep_lock_class(), hashtext(queue));
  perform pg_notify('conveyor', 'handover:' || queue);
end $$;

-- The watch. Of the listeners whose workers are of one kind and have room, two have a seat and answer
-- notifications. The rest are reserves. One who joins is a reserve before it tries the seats, and one who
-- leaves gives up its seat before it looks for reserves, so no seat is left empty unnoticed.

-- Returns the seat that this session now has, if any.
create function conveyor.join_watch(kind text, is_new boolean) returns integer language plpgsql as $$
begin
  if is_new then
    perform pg_advisory_lock_shared(conveyor.watch_lock_key(kind, 0));
  end if;
  return case when pg_try_advisory_lock(conveyor.watch_lock_key(kind, 1)) then 1
              when pg_try_advisory_lock(conveyor.watch_lock_key(kind, 2)) then 2 end;
end $$;

-- Calls up to `calls` reserves, each on its own channel. They are drawn by lot, as one may be frozen.
create function conveyor.leave_watch(kind text, has_joined boolean, seat integer, calls integer) returns void
language plpgsql as $$
declare
  everyone constant bigint := conveyor.watch_lock_key(kind, 0);
begin
  perform pg_advisory_unlock_shared(everyone) where has_joined;
  perform pg_advisory_unlock(conveyor.watch_lock_key(kind, seat)) where seat is not null;
  -- Reading pg_locks is slow, and there is no need if nobody else has the lock.
  if calls = 0 then
    return;
  elsif pg_try_advisory_xact_lock(everyone) then
    return;
  end if;
  perform pg_notify('conveyor_pg_reserve_' || pid, 'call:' || kind) from (
    select pid from pg_locks
    where locktype = 'advisory' and objsubid = 1
      and database = (select oid from pg_database where datname = current_database())
      and (classid::bigint << 32 | objid::bigint)
          in (everyone, conveyor.watch_lock_key(kind, 1), conveyor.watch_lock_key(kind, 2))
    group by pid having count(*) = 1 order by random() limit calls) reserves;
end $$;
