-- The cycle of a worker that serves several queues, in one call and one commit. It takes the steps of
-- fetch.sql, but finishes each for every queue before it begins the next. One queue's due work can end a
-- hold in another, and a call that does that must hold no barrier lock.

-- `asks` is an array of objects, in the order that the queues are to be offered the free slots:
--
--   queue, last_priority, last_id, runs_groups, ticket_cursor   as for a fetch from one queue
--   has_outcomes   some of the outcomes are of this queue's jobs
--   looks          look for its due work
--   share          the most slots that it may fill
--
-- The reply is the unrecorded outcomes, and a list with [its place in `asks`, slots offered, slots filled,
-- the reply of a fetch] for each queue that was offered slots or has something else to say.
create function conveyor.settle_and_claim_several(
  worker text, asks jsonb, slots integer, completed_ids bigint[], completed_claims bigint[], results jsonb,
  returned jsonb, skips_last_stalls boolean
) returns text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set enable_memoize = off set plan_cache_mode = force_generic_plan set lock_timeout = '2s' set extra_float_digits = 1 as $$
declare
  last_place constant integer := jsonb_array_length(asks) - 1;
  queues text[];
  settled text[];
  ask jsonb;
  queue text;
  is_watched boolean;
  is_guarded boolean;
  completes_first boolean := returned is not null;  -- Otherwise the first claim may, in its own statement.
  all_recorded boolean;
  unrecorded json;
  due record;
  must_not_claim boolean;
  offered integer;
  claim record;
  answers text;
  ignored text;  -- An assignment is cheaper than PERFORM.
  -- These have an element for each place in `asks`.
  next_due float8[];
  chores_due boolean[];
  check_due float8[];
  has_issued boolean[];
  is_tripping boolean[];
  has_expired_backlog boolean[];
begin
  for place in 0 .. last_place loop
    queues[place] := asks -> place ->> 'queue';
    if asks -> place ? 'has_outcomes' then
      settled := settled || queues[place];
    end if;
    completes_first := completes_first or asks -> place ?| '{looks,runs_groups}';
  end loop;
  select exists (select from conveyor.watchers where queue_name = any (queues) and expires_at > statement_timestamp()),
         exists (select from conveyor.breakers where queue_name = any (settled))
           or exists (select from conveyor.limits where queue_name = any (settled))
  into is_watched, is_guarded;
  if not is_watched then
    ignored := set_config('conveyor_pg.unwatched', 'on', true);
  end if;

  completes_first := completes_first or is_watched or is_guarded;
  if completes_first and completed_ids is not null then
    all_recorded := conveyor.complete_jobs(worker, completed_ids, completed_claims, results);
  end if;
  if returned is not null then
    all_recorded := conveyor.return_jobs(worker, returned) and all_recorded is not false;
  end if;
  if not all_recorded then
    unrecorded := conveyor.unrecorded_outcomes(worker, completed_ids, completed_claims, returned);
  end if;

  for place in 0 .. last_place loop
    queue := queues[place];
    if returned is not null and is_guarded and queue = any (settled) then
      is_tripping[place] := (
        select conveyor.count_failures(queue, worker, coalesce((
          select jsonb_agg(outcome) from jsonb_array_elements(returned) outcome
          where (select queue_name from conveyor.jobs where id = (outcome -> 'id')::bigint) = queue), '[]'))
        where exists (select from conveyor.breakers where queue_name = queue));
    end if;
    if asks -> place ? 'looks' or returned is not null and queue = any (settled) then
      set constraints conveyor.changed immediate;  -- The claim must see what follows from each change.
      due := conveyor.find_due_work(worker, queue);
      next_due[place] := due.next_due;
      chores_due[place] := due.chores_due;
      check_due[place] := conveyor.next_group_check(queue);
      has_expired_backlog[place] := conveyor.has_expired_backlog();
      ignored := set_config('conveyor_pg.has_expired_backlog', '', true);  -- It is about this queue alone.
    end if;
  end loop;
  must_not_claim := current_setting('conveyor_pg.has_resumed', true) = 'on';

  for place in 0 .. last_place loop
    ask := asks -> place;
    queue := queues[place];
    if check_due[place] = 0 then
      has_issued[place] := conveyor.run_group_checks(queue);
    end if;
    if ask ? 'runs_groups' and ask ? 'has_outcomes' and completed_ids is not null then
      has_issued[place] := conveyor.release_groups(queue, array(
        select id from conveyor.jobs where id = any (completed_ids) and (queue_name = queue) is true), must_not_claim)
        or has_issued[place];
    end if;
  end loop;

  for place in 0 .. last_place loop
    ask := asks -> place;
    queue := queues[place];
    offered := least(slots, (ask -> 'share')::integer);
    continue when offered = 0 and next_due[place] is null and not ask ? 'has_outcomes';
    if offered > 0 and must_not_claim is not true then
      ignored := set_config('conveyor_pg.has_expired_backlog', case when has_expired_backlog[place] then 'on' else '' end, true);
      claim := conveyor.claim_jobs(
        worker, queue, offered, (ask -> 'last_priority')::integer, (ask -> 'last_id')::bigint, skips_last_stalls,
        (ask ->> 'ticket_cursor')::float8[], null, case when all_recorded is null then completed_ids end, completed_claims, results);
      all_recorded := coalesce(all_recorded, claim.all_recorded);
      slots := slots - coalesce(claim.filled, 0);
      -- If this claim could not read the pauses, a later queue must not profit by a moment's luck.
      must_not_claim := claim.has_pauses is null;
    elsif offered = 0 and not is_guarded and next_due[place] is null and has_issued[place] is null then
      continue;  -- Its jobs have ended, and nothing follows from that.
    else
      -- The columns are those of claim_jobs, as one variable's fields must not change their types.
      select null::float8[] ticket_cursor, case when offered = 0 then '[]' end claimed, null::float8 throttled_for,
             true may_leave_room, true has_pauses, false has_tickets, 0 filled, null::boolean all_recorded into claim;
    end if;

    if is_guarded and ask ? 'has_outcomes' then
      perform conveyor.check_breaker(queue, job_name, group_name) from conveyor.breakers
      where canary_id = any (completed_ids) and (queue_name = queue) is true;
      chores_due[place] := chores_due[place] or found;
      -- Jobs that have ended make room under a limit. A worker that may not use it all tells the sleepers.
      perform conveyor.wake(queue) from conveyor.limits
      where claim.may_leave_room and queue_name = queue and concurrency is not null limit 1;
    end if;
    if has_issued[place] and claim.may_leave_room is not false then
      perform conveyor.wake(queue);
    end if;
    if check_due[place] = 0 or has_issued[place] is not null or claim.has_tickets then
      check_due[place] := conveyor.next_group_check(queue);
    end if;
    answers := concat(
      answers || ',', '[', place, ',', offered, ',', coalesce(claim.filled, 0), ',[', coalesce(claim.claimed, 'null'), ',[],',
      coalesce(next_due[place]::text, 'null'), ',', coalesce(chores_due[place], false)::text, ',',
      coalesce(claim.throttled_for::text, 'null'), ',', coalesce(to_json(claim.ticket_cursor), 'null'), ',',
      coalesce(check_due[place]::text, 'null'), ',', coalesce(is_tripping[place], false)::text, ',',
      coalesce(has_expired_backlog[place], false)::text, ']]');
  end loop;
  if not completes_first and completed_ids is not null
     and not coalesce(all_recorded, conveyor.complete_jobs(worker, completed_ids, completed_claims, results)) then
    unrecorded := conveyor.unrecorded_outcomes(worker, completed_ids, completed_claims, returned);
  end if;
  return concat('[', coalesce(unrecorded, '[]'), ',[', answers, ']]');
end $$;

-- A procedure, for the same reasons as fetch_next_jobs.
create procedure conveyor.fetch_from_queues(
  worker text, asks jsonb, slots integer, completed_ids bigint[], completed_claims bigint[], results jsonb,
  returned jsonb, skips_last_stalls boolean, inout reply text default null
) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  reply := conveyor.settle_and_claim_several(worker, asks, slots, completed_ids, completed_claims, results, returned,
                                             skips_last_stalls);
  commit;
end $$;
