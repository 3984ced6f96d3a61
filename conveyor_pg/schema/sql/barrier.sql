-- The barrier. A claim holds the barrier lock shared, and reads the pauses after taking it. Each new
-- entry in the history takes that lock exclusively, but only as its transaction commits. So no claim
-- that missed a pause can commit after it, and a console transaction that is left open stalls nobody.
-- While it has the lock, the entry also takes its place in commit order, and notifies the workers.
--
-- An entry about a group of one queue takes only that queue's group barrier, which claims of grouped
-- jobs hold too. So it stops no other claim, and it wakes only workers that may have gained a job.

create function conveyor.take_barrier(queue text, group_name text, may_unblock boolean) returns void
language plpgsql as $$
begin
  perform pg_advisory_xact_lock(conveyor.history_lock_key());
  perform pg_advisory_xact_lock(case when group_name is null or queue = '__all__' then conveyor.barrier_lock_key()
                                     else conveyor.group_barrier_lock_key(queue) end);
  if group_name is not null and may_unblock then
    perform conveyor.recheck_groups(queue, group_name);
  end if;
  -- 'history' names no queue, as release 0.1 takes a payload that it does not know for a queue's handover.
  -- It ignores what follows 'pauses'.
  perform pg_notify('conveyor', case when group_name is null then 'pauses:' || queue else 'history' end);
end $$;

-- SET CONSTRAINTS ALL IMMEDIATE would fire a deferred trigger early, and the barrier would then
-- stop every claim until that transaction ended. So the first trigger only arms a second one.
create function conveyor.defer_barrier() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  set constraints conveyor.cross_barrier deferred;
  update conveyor.pause_history set id = -id where id = new.id;
  return null;
end $$;

create function conveyor.cross_barrier() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  -- An entry about a worker names only the first of its queues.
  perform conveyor.take_barrier(case when new.worker_id is null then new.queue_name else '__all__' end,
                                new.group_name, new.action <> 'paused');
  update conveyor.pause_history
  set id = default,
      happened_at = coalesce(happened_at, clock_timestamp()),
      still_held = exists (select from conveyor.pauses_holding(new.queue_name, new.job_name, new.group_name))
  where id = new.id;
  return null;
end $$;

-- An entry that a restore or a subscription copies in keeps the id and the time that it was given.
create constraint trigger defer_barrier after insert on conveyor.pause_history
  deferrable initially deferred for each row when (new.still_held is null and not conveyor.is_replicating())
  execute function conveyor.defer_barrier();
-- Only defer_barrier() arms this one. It may do so after its query has ended, when is_replicating() cannot tell.
create constraint trigger cross_barrier after update on conveyor.pause_history
  deferrable initially deferred for each row when (new.id < 0 and pg_trigger_depth() > 0)
  execute function conveyor.cross_barrier();

-- A pause that is copied in makes no entry, but it is a barrier and a wake-up all the same.
create function conveyor.cross_barrier_unrecorded() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  if tg_op <> 'INSERT' then
    perform conveyor.take_barrier(old.queue_name, nullif(conveyor.group_of(old), '__all__'), true);
  end if;
  if tg_op <> 'DELETE' and not (tg_table_name = 'paused_groups' and conveyor.is_order_hold(new.paused_by, new.hold)) then
    perform conveyor.take_barrier(new.queue_name, nullif(conveyor.group_of(new), '__all__'), false);
  end if;
  return null;
end $$;

create constraint trigger cross_barrier_unrecorded after insert or update or delete on conveyor.paused_groups
  deferrable initially deferred for each row when (current_setting('session_replication_role') = 'replica')
  execute function conveyor.cross_barrier_unrecorded();
create constraint trigger cross_barrier_unrecorded after insert or update or delete on conveyor.paused_job_names
  deferrable initially deferred for each row when (current_setting('session_replication_role') = 'replica')
  execute function conveyor.cross_barrier_unrecorded();

-- session_replication_role = replica must not be a way around the barrier.
alter table conveyor.pause_history
  enable always trigger defer_barrier, enable always trigger cross_barrier;
alter table conveyor.paused_job_names enable always trigger cross_barrier_unrecorded;
alter table conveyor.paused_groups enable always trigger cross_barrier_unrecorded;
