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
