-- A worker's whole cycle in one call and one commit: record what has finished, promote what is
-- due, and claim a job for each free slot.
--
-- It locks job rows, then the pause table, then the barrier, and waits for none of them.
--
-- fetch_several.sql takes the same steps for several queues, and a change here belongs there too. They are
-- apart so that a worker of one queue does not pay for its loops and its JSON.
--
-- Release 0.1 decodes the reply strictly, and may still be running. So only a caller that gives
-- `runs_groups` gets the reply's last four elements.

-- `claimed` is a JSON array, or null for "cannot tell now, ask again soon". `filled` is how many slots those
-- jobs fill. It may complete jobs too, if it is given any. Only then is `all_recorded` not null.
-- `may_leave_room` says that a limit or a group may have room which this worker has not used.
create function conveyor.claim_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint, skips_last_stalls boolean,
  inout ticket_cursor float8[] default null, reach bigint default null,
  completed_ids bigint[] default null, completed_claims bigint[] default null, results jsonb default null,
  out claimed text, out throttled_for float8, out may_leave_room boolean, out has_pauses boolean, out has_tickets boolean,
  out filled integer, out all_recorded boolean
) language plpgsql as $$
declare
  who conveyor.claimant;
  most_held integer;
  worker_is_paused boolean;
  is_gated boolean;
  taken tid[];
  started timestamptz;
  written text[];
begin
  -- An open TRUNCATE owns the table and will want the barrier, so the table comes first.
  begin
    lock table conveyor.paused_job_names in access share mode nowait;
  exception when lock_not_available then
    return;
  end;
  if not pg_try_advisory_xact_lock_shared(conveyor.barrier_lock_key()) then
    return;
  end if;

  -- This statement's snapshot is newer than the barrier, so it sees every committed pause. It looks
  -- for a ticket at the end of the line, where no dead ones lie in the way.
  select worker, queue_name, job_names, '{}', revision, skips_last_stalls, false, job_options, batches, is_lifo,
         exists (select from conveyor.paused_job_names where queue_name in (queue, '__all__')),
         exists (select from conveyor.worker_pauses where worker_id = worker),
         exists (select from conveyor.limits where queue_name = queue)
           or exists (select from conveyor.ramps where (queue_name, group_name) = (queue, '__all__')),
         revision > 1 and (select priority from conveyor.tickets where queue_name = queue
                           order by priority desc, turn desc limit 1) is not null
  into who.worker, who.queue, who.handled, who.held, who.revision, who.skips_last_stalls, who.has_more_held,
       who.job_options, who.batches, who.is_lifo, has_pauses, worker_is_paused, is_gated, has_tickets
  from conveyor.worker_leases where id = worker and seen_at + lease > statement_timestamp();
  if not found then  -- A job that was claimed with no lease would be rescued while it ran.
    return;
  elsif who.queue <> queue then  -- The lease describes only the worker's first queue.
    select queue_name, job_names, job_options, batches into strict who.queue, who.handled, who.job_options, who.batches
    from conveyor.other_queues where (queue_name, worker_id) = (queue, worker);
  end if;
  if has_pauses then
    most_held := 50 + 10 * slots;  -- Past this, looking up each job's name is cheaper.
    select held, is_gated or held <> '{}' and exists (select from conveyor.canaries where queue_name = queue)
    into who.held, is_gated
    from (select array(select * from conveyor.held_names(queue) limit most_held) held offset 0) found_now;
    who.has_more_held := cardinality(who.held) = most_held;
    if who.has_more_held and conveyor.is_held(queue, '__all__') then
      who.held := '{__all__}';
    end if;
  end if;

  if not (worker_is_paused or is_gated or has_tickets or who.batches is not null or '__all__' = any (who.held)) then
    taken := conveyor.lock_next_jobs(who, '{}', slots, last_priority, last_id, reach);
    filled := cardinality(taken);
    may_leave_room := false;
    if filled = 0 then
      claimed := '[]';
    else
      written := conveyor.write_jobs(worker, taken, clock_timestamp(), who.job_options, completed_ids, completed_claims, results);
      claimed := '[' || conveyor.started_jobs(written) || ']';
      all_recorded := cardinality(written) = filled + cardinality(completed_ids);
    end if;
    return;
  end if;

  if completed_ids is not null then  -- Limits count the jobs that are active.
    all_recorded := conveyor.complete_jobs(worker, completed_ids, completed_claims, results);
  end if;
  if is_gated and not has_tickets and who.revision > 1 then  -- A paused group's canary may be waiting for room.
    has_tickets := exists (select from conveyor.canaries where queue_name = queue and group_name is not null);
  end if;
  if worker_is_paused then
    taken := '{}';
  elsif has_tickets or who.batches is not null then
    if who.batches is null then
      select * into ticket_cursor, claimed, filled, throttled_for
      from conveyor.take_turns(who, is_gated, slots, last_priority, last_id, ticket_cursor);
    else
      select * into ticket_cursor, claimed, filled, throttled_for
      from conveyor.claim_batches(who, is_gated, has_tickets, slots, last_priority, last_id, ticket_cursor);
    end if;
    claimed := case when filled is not null then concat('[', claimed, ']') end;
    may_leave_room := (is_gated or has_tickets) and (who.handled is not null or who.batches is not null or filled = slots);
    return;
  elsif is_gated then
    select * into taken, started, throttled_for
    from conveyor.admit_jobs(who, slots, last_priority, last_id, 2147483647);
  else
    taken := '{}';
  end if;
  filled := cardinality(taken);
  may_leave_room := (is_gated or has_tickets) and (worker_is_paused or who.handled is not null or filled = slots);
  claimed := case when taken = '{}' then '[]' when taken is not null then '[' || conveyor.start_jobs(who, taken, started) || ']' end;
end $$;

-- Makes waiting whatever has become ready. Says when to look again, and whether the worker has a
-- chore to do in a call of its own.
create function conveyor.find_due_work(worker text, queue text, out next_due float8, out chores_due boolean)
language plpgsql as $$
declare
  next_tick timestamptz;
  has_flow_checks boolean;
  has_breakers boolean;
  next_look timestamptz;
  next_expiry timestamptz;
begin
  select (select next_run_at from conveyor.schedules where queue_name = queue and next_run_at is not null
          order by next_run_at limit 1) <= statement_timestamp(),
         (select next_run_at from conveyor.schedules where queue_name = queue and next_run_at > statement_timestamp()
          order by next_run_at limit 1),
         (select min(parent_id) from conveyor.flow_checks) is not null,
         exists (select from conveyor.breakers where queue_name = queue),
         (select expires_at from conveyor.expiries where queue_name = queue order by expires_at, job_id limit 1)
  into chores_due, next_tick, has_flow_checks, has_breakers, next_expiry;
  if next_expiry is not null then  -- Jobs that expire close together are cancelled together.
    next_tick := least(next_tick, greatest(next_expiry, statement_timestamp() + '250 ms'));
  end if;
  if next_expiry <= statement_timestamp() then
    perform set_config('conveyor_pg.has_expired_backlog', 'on', true) from conveyor.count_due_expiries(queue, 5000) where due = 5000;
  end if;
  if has_breakers then
    next_look := conveyor.next_breaker_look(queue);
    chores_due := chores_due or next_look <= statement_timestamp();
    next_tick := least(next_tick, case when next_look > statement_timestamp() then next_look end);
  end if;
  next_due := least(case when has_flow_checks then conveyor.advance_flows() end,
                    conveyor.promote_due_jobs(queue), date_part('epoch', next_tick - clock_timestamp()), 86400);
  if next_expiry <= statement_timestamp() or (select min(job_id) from conveyor.failed_parents where queue_name = queue) is not null then
    chores_due := chores_due or (select revision > 1 from conveyor.worker_leases where id = worker);  -- 0.1 has neither chore
  end if;
end $$;

-- The seconds until a group of this queue next needs a look.
create function conveyor.next_group_check(queue text) returns float8 language plpgsql as $$
begin
  return (select greatest(0, date_part('epoch', due_at - clock_timestamp())) from conveyor.group_checks
          where queue_name = queue order by due_at limit 1);
end $$;

-- Returns the reply, a JSON array whose elements are the fields of the class Fetched in _ops/claim.
-- `runs_groups` is true once one of the worker's claims has found tickets, and null for release 0.1.
create function conveyor.settle_and_claim(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb,
  skips_last_stalls boolean default false, runs_groups boolean default null, ticket_cursor float8[] default null,
  reach bigint default null
) returns text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set enable_memoize = off set plan_cache_mode = force_generic_plan set lock_timeout = '2s' set extra_float_digits = 1 as $$
declare
  all_recorded boolean;
  unrecorded json;
  next_due float8;
  chores_due boolean;
  check_due float8;
  has_issued boolean;
  must_not_claim boolean;
  is_tripping boolean;
  has_claimed boolean;
  claim record;
begin
  perform set_config('conveyor_pg.unwatched', 'on', true) where not exists (
    select from conveyor.watchers where queue_name = queue and expires_at > statement_timestamp());
  -- Nothing has to come between a busy worker's completions and its claim, so one statement can write both.
  -- Watchers would hear of them out of order.
  if found and returned is null and last_id is not null and slots > 0 and runs_groups is not true then
    claim := conveyor.claim_jobs(worker, queue, slots, last_priority, last_id, skips_last_stalls, ticket_cursor, reach,
                                 completed_ids, completed_claims, results);
    all_recorded := claim.all_recorded;
    has_claimed := true;
  end if;
  if all_recorded is not true then
    if all_recorded is null and completed_ids is not null then
      all_recorded := conveyor.complete_jobs(worker, completed_ids, completed_claims, results);
    end if;
    if returned is not null then
      all_recorded := conveyor.return_jobs(worker, returned) and all_recorded is not false;
      select conveyor.count_failures(queue, worker, returned) into is_tripping
      where exists (select from conveyor.breakers where queue_name = queue);
    end if;
    if not all_recorded then
      unrecorded := conveyor.unrecorded_outcomes(worker, completed_ids, completed_claims, returned);
    end if;
  end if;
  if has_claimed is null then
    -- A worker sends no cursor when something is due, and at least every 100 ms.
    if last_id is null or returned is not null then
      set constraints conveyor.changed immediate;  -- The claim must see what follows from each change.
      select * into next_due, chores_due from conveyor.find_due_work(worker, queue);
      must_not_claim := current_setting('conveyor_pg.has_resumed', true) = 'on';
      check_due := conveyor.next_group_check(queue);
      has_issued := case when check_due = 0 then conveyor.run_group_checks(queue) end;
    end if;
    if runs_groups and completed_ids is not null then
      has_issued := conveyor.release_groups(queue, completed_ids, must_not_claim) or has_issued;
    end if;
    if slots > 0 and must_not_claim is not true then
      claim := conveyor.claim_jobs(worker, queue, slots, last_priority, last_id, skips_last_stalls, ticket_cursor, reach);
    else
      select null::float8[] ticket_cursor, case when slots = 0 then '[]' end claimed, null::float8 throttled_for,
             true may_leave_room, true has_pauses, false has_tickets into claim;
    end if;
  end if;
  -- The usual call of a busy worker has nothing more to do or to say.
  if unrecorded is null and next_due is null and not (runs_groups or claim.has_pauses or claim.has_tickets or claim.may_leave_room) then
    return '[' || claim.claimed || ',[],null,false,' || coalesce(claim.throttled_for::text, 'null') || ']';
  end if;
  -- A breaker's canary runs under its pause, so a queue with no pause is spared this look.
  if (claim.has_pauses is not false or runs_groups) and completed_ids is not null then
    perform conveyor.check_breaker(queue, job_name, group_name) from conveyor.breakers
    where canary_id = any (completed_ids) and exists (select from conveyor.breakers where queue_name = queue);
    chores_due := chores_due or found;
  end if;
  -- Jobs that have ended make room under a limit, or in a group. A worker that may not use it all tells the sleepers.
  if has_issued and (claim.may_leave_room is not false or runs_groups is null) then
    perform conveyor.wake(queue);
  elsif claim.may_leave_room and (completed_ids is not null or returned is not null) then
    perform conveyor.wake(queue) from conveyor.limits where queue_name = queue and concurrency is not null limit 1;
  end if;
  if check_due = 0 or has_issued is not null or claim.has_tickets then
    check_due := conveyor.next_group_check(queue);
  end if;
  return concat('[', coalesce(claim.claimed, 'null'), ',', coalesce(unrecorded, '[]'), ',',
                coalesce(next_due::text, 'null'), ',', coalesce(chores_due, false)::text, ',',
                coalesce(claim.throttled_for::text, 'null'),
                case when runs_groups is not null and (claim.has_tickets or check_due is not null or is_tripping
                                                       or conveyor.has_expired_backlog()) then concat(
                  ',', coalesce(to_json(claim.ticket_cursor), 'null'), ',', coalesce(check_due::text, 'null'),
                  ',', (is_tripping is true)::text, ',', conveyor.has_expired_backlog()::text) end, ']');
end $$;

-- This is a procedure so that it commits before it replies, and a worker that freezes with the reply
-- unread holds no lock. It can also leave a stricter default isolation, whose one snapshot would be older
-- than the barrier.
create procedure conveyor.fetch_next_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb,
  inout reply text default null, skips_last_stalls boolean default false,
  runs_groups boolean default null, ticket_cursor float8[] default null, reach bigint default null
) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  reply := conveyor.settle_and_claim(worker, queue, slots, last_priority, last_id, completed_ids, completed_claims,
                                     results, returned, skips_last_stalls, runs_groups, ticket_cursor, reach);
  commit;
end $$;
