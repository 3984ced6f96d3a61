-- A worker's whole cycle in one call and one commit: record what has finished, promote what is
-- due, and claim a job for each free slot.
--
-- It locks job rows, then the pause table, then the barrier, and waits for none of them.
--
-- Release 0.1 decodes the reply strictly, and may still be running. So the reply as a whole cannot
-- gain an element. A claimed job can gain one at its end, but its details may have only fields of
-- 0.1's Job.

-- Gives jobs that are about to be claimed the options that their add left out and that the worker's
-- definitions have. Returns where the rows now are, for those that it changed.
create function conveyor.apply_definitions(job_options jsonb, taken tid[]) returns tid[] language plpgsql as $$
declare
  moved tid[];
begin
  with filled as (
    update conveyor.jobs j
    set (max_attempts, max_stalls, timeout, backoff, max_backoff) = (
      f.max_attempts, f.max_stalls, f.timeout, f.backoff, f.max_backoff)
    from (select ctid as location, after.*
          from conveyor.jobs old, lateral (
            select coalesce(case when has_default_attempts then max_attempts end, old.max_attempts),
                   coalesce(case when has_default_stalls then max_stalls end, old.max_stalls),
                   coalesce(old.timeout, make_interval(secs => timeout)),
                   coalesce(old.backoff, make_interval(secs => backoff)),
                   coalesce(old.max_backoff, make_interval(secs => max_backoff))
            from jsonb_to_record(job_options -> old.name) defined (
              max_attempts integer, max_stalls integer, timeout float8, backoff float8, max_backoff float8)
          ) after (max_attempts, max_stalls, timeout, backoff, max_backoff)
          where ctid = any (taken)) f
    where j.ctid = f.location
      and (j.max_attempts, j.max_stalls, j.timeout, j.backoff, j.max_backoff)
          is distinct from (f.max_attempts, f.max_stalls, f.timeout, f.backoff, f.max_backoff)
    returning j.ctid)
  select array_agg(ctid) into moved from filled;
  return moved;
end $$;

-- `claimed` is a JSON array, or null for "cannot tell now, ask again soon".
create function conveyor.claim_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint, skips_last_stalls boolean,
  out claimed text, out throttled_for float8, out may_leave_room boolean, out has_pauses boolean
) language plpgsql as $$
declare
  who conveyor.claimant;
  most_held integer;
  worker_is_paused boolean;
  is_gated boolean;
  defined jsonb;
  taken tid[];
  started timestamptz;
  started_epoch text;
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

  -- This statement's snapshot is newer than the barrier, so it sees every committed pause.
  select worker, queue, job_names, '{}', revision, skips_last_stalls, false, job_options,
         exists (select from conveyor.paused_job_names where queue_name in (queue, '__all__')),
         exists (select from conveyor.worker_pauses where worker_id = worker),
         exists (select from conveyor.limits where queue_name = queue)
           or exists (select from conveyor.ramps where (queue_name, group_name) = (queue, '__all__'))
  into who.worker, who.queue, who.handled, who.held, who.revision, who.skips_last_stalls, who.has_more_held,
       defined, has_pauses, worker_is_paused, is_gated
  from conveyor.worker_leases where id = worker and seen_at + lease > statement_timestamp();
  if not found then  -- A job that was claimed with no lease would be rescued while it ran.
    return;
  elsif has_pauses then
    most_held := 50 + 10 * slots;  -- Past this, looking up each job's name is cheaper.
    select held, is_gated or held <> '{}' and exists (select from conveyor.canaries where queue_name = queue)
    into who.held, is_gated
    from (select array(select * from conveyor.held_names(queue) limit most_held) held offset 0) found_now;
    who.has_more_held := cardinality(who.held) = most_held;
    if who.has_more_held and conveyor.is_held(queue, '__all__') then
      who.held := '{__all__}';
    end if;
  end if;

  if worker_is_paused then
    taken := '{}';
  elsif is_gated then
    select * into taken, started, throttled_for
    from conveyor.admit_jobs(who, slots, last_priority, last_id);
  elsif '__all__' = any (who.held) then
    taken := '{}';
  else
    taken := conveyor.lock_next_jobs(who, '{}', slots, last_priority, last_id);
    started := clock_timestamp();
  end if;
  may_leave_room := is_gated and (worker_is_paused or who.handled is not null or cardinality(taken) = slots);
  if taken is null or cardinality(taken) = 0 then
    claimed := case when taken is not null then '[]' end;
    return;
  elsif defined is not null then
    taken := taken || conveyor.apply_definitions(defined, taken);
  end if;

  started_epoch := date_part('epoch', started);
  -- A reply is one value, so it carries small payloads only. Each travels as a string, which
  -- lets one that Python cannot decode fail alone. concat() is faster than json_build_array().
  with activated as (
    update conveyor.jobs
    set state = conveyor.constant_state('active'), worker_id = worker, claim = claim + 1, started_at = started,
        attempt = least(attempt, 1000000000) + 1
    where ctid = any (taken)
    returning concat_ws(',', priority, id, claim, to_json(name::text), attempt, max_attempts,
      stalls, max_stalls, date_part('epoch', created_at), date_part('epoch', run_at),
      started_epoch, coalesce(date_part('epoch', timeout)::text, '0'), coalesce(parent_id::text, '0'),
      case when errors is null and progress is null and on_child_failure is null
            and pg_column_compression(data) is null and pg_column_size(data) <= 8192
           then to_json(data::text) else 'null' end,
      case when dedup_key is null then '{"meta":' || meta::text || '}'
           else jsonb_strip_nulls(jsonb_build_object('meta', meta, 'dedup_key', dedup_key))::text end) as fields)
  select concat('[[', array_to_string(array(select fields from activated), '],['), ']]') into claimed;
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
begin
  select (select next_run_at from conveyor.schedules where queue_name = queue and next_run_at is not null
          order by next_run_at limit 1) <= statement_timestamp(),
         (select next_run_at from conveyor.schedules where queue_name = queue and next_run_at > statement_timestamp()
          order by next_run_at limit 1),
         (select min(parent_id) from conveyor.flow_checks) is not null,
         exists (select from conveyor.breakers where queue_name = queue)
  into chores_due, next_tick, has_flow_checks, has_breakers;
  if has_breakers then
    next_look := conveyor.next_breaker_look(queue);
    chores_due := chores_due or next_look <= statement_timestamp();
    next_tick := least(next_tick, case when next_look > statement_timestamp() then next_look end);
  end if;
  next_due := least(case when has_flow_checks then conveyor.advance_flows() end,
                    conveyor.promote_due_jobs(queue), date_part('epoch', next_tick - clock_timestamp()), 86400);
  if (select min(job_id) from conveyor.failed_parents where queue_name = queue) is not null then
    chores_due := chores_due or (select revision > 1 from conveyor.worker_leases where id = worker);  -- 0.1 has no such chore
  end if;
end $$;

create function conveyor.settle_and_claim(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb,
  skips_last_stalls boolean default false
) returns text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set enable_memoize = off set plan_cache_mode = force_generic_plan set lock_timeout = '2s' set extra_float_digits = 1 as $$
declare
  all_recorded boolean;
  unrecorded json;
  next_due float8;
  chores_due boolean;
  claim record;
begin
  perform set_config('conveyor_pg.unwatched', 'on', true) where not exists (
    select from conveyor.watchers where queue_name = queue and expires_at > statement_timestamp());
  if completed_ids is not null then
    all_recorded := conveyor.complete_jobs(worker, completed_ids, completed_claims, results);
  end if;
  if returned is not null then
    all_recorded := conveyor.return_jobs(worker, returned) and all_recorded is not false;
    perform conveyor.count_failures(queue, worker, returned)
    where exists (select from conveyor.breakers where queue_name = queue);
  end if;
  if not all_recorded then
    unrecorded := conveyor.unrecorded_outcomes(worker, completed_ids, completed_claims, returned);
  end if;
  -- A worker sends no cursor when something is due, and at least every 100 ms.
  if last_id is null or returned is not null then
    select * into next_due, chores_due from conveyor.find_due_work(worker, queue);
  end if;
  if slots > 0 then
    claim := conveyor.claim_jobs(worker, queue, slots, last_priority, last_id, skips_last_stalls);
  else
    select '[]'::text claimed, null::float8 throttled_for, true may_leave_room, true has_pauses into claim;
  end if;
  -- A breaker's canary runs under its pause, so a queue with no pause is spared this look.
  if claim.has_pauses is not false and completed_ids is not null then
    perform conveyor.check_breaker(queue, job_name, group_name) from conveyor.breakers
    where canary_id = any (completed_ids) and exists (select from conveyor.breakers where queue_name = queue);
    chores_due := chores_due or found;
  end if;
  -- Jobs that have ended make room under a limit. A worker that may not use it all tells the sleepers.
  if claim.may_leave_room and (completed_ids is not null or returned is not null) then
    perform conveyor.wake(queue) from conveyor.limits where queue_name = queue and concurrency is not null limit 1;
  end if;
  return concat('[', coalesce(claim.claimed, 'null'), ',', coalesce(unrecorded, '[]'), ',',
                coalesce(next_due::text, 'null'), ',', coalesce(chores_due, false)::text, ',',
                coalesce(claim.throttled_for::text, 'null'), ']');
end $$;

-- This is a procedure so that it commits before it replies, and a worker that freezes with the reply
-- unread holds no lock. It can also leave a stricter default isolation, whose one snapshot would be older
-- than the barrier.
create procedure conveyor.fetch_next_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb,
  inout reply text default null, skips_last_stalls boolean default false
) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  reply := conveyor.settle_and_claim(worker, queue, slots, last_priority, last_id,
                                     completed_ids, completed_claims, results, returned, skips_last_stalls);
  commit;
end $$;
