-- Wake-ups. A commit that notifies holds a cluster-wide lock through its WAL flush, so a producer
-- notifies only when a worker is asleep. A sleeper says so by holding its queue's sleep lock. A
-- producer that gets the lock shared keeps it until it commits, so that nobody can fall asleep
-- without seeing its job.
create function conveyor.wake(queue text) returns boolean language plpgsql as $$
begin
  -- PREPARE TRANSACTION refuses a transaction that has notified.
  if current_setting('conveyor_pg.notify', true) = 'off'
     or pg_try_advisory_xact_lock_shared(hashtext('conveyor'), hashtext(queue)) then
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

-- The WHEN clause remembers the last queue of this transaction: a bulk insert fires once.
create constraint trigger wake_on_insert after insert on conveyor.jobs
  deferrable initially deferred for each row
  when (case when current_setting('conveyor_pg.woke', true) = 'conveyor' || '/' || new.queue_name
             then false
             else set_config('conveyor_pg.woke', 'conveyor' || '/' || new.queue_name, true) <> ''
        end)
  execute function conveyor.wake_workers();

-- The sleeper's side, for a direct connection only. True: this session holds the sleep lock.
-- False: another does, which serves as well. Null: a producer is committing, so try again.
create function conveyor.take_sleep_lock(queue text) returns boolean language plpgsql as $$
begin
  return case
    when pg_try_advisory_lock(hashtext('conveyor'), hashtext(queue)) then true
    when not pg_try_advisory_xact_lock_shared(hashtext('conveyor'), hashtext(queue)) then false
  end;
end $$;

create function conveyor.hand_over_sleep_lock(queue text) returns void language plpgsql as $$
begin
  perform pg_advisory_unlock(hashtext('conveyor'), hashtext(queue));
  perform pg_notify('conveyor', 'handover:' || queue);
end $$;
