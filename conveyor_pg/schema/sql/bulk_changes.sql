-- Changing a batch of the jobs that match a filter, by the same functions that change one.

create function conveyor.matching_among(ids bigint[], filter jsonb) returns bigint[] language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_custom_plan set jit = off as $$
begin
  if ids = '{}' then  -- The planner takes an empty list to imply the condition of any partial index, and may read all of one.
    return ids;
  end if;
  return array(select id from conveyor.jobs j where id = any (ids) and conveyor.job_matches(j, filter) is true);
end $$;

-- The jobs that an action on `ids` would change, with their descendants. It would also lock `above`, and the keys of `keyed`.
create function conveyor.reach_of(
  action text, ids bigint[], states text[], out reached bigint[], out keyed bigint[], out above bigint[]
) language plpgsql stable set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  if action ^@ 'retry' then
    select * into reached, keyed, above from conveyor.jobs_to_restart(ids, 'completed' = any (states));
  elsif action = 'cancel' then
    reached := conveyor.unfinished_among(conveyor.with_descendants(conveyor.unfinished_among(ids)));
  elsif action = 'promote' then  -- A job that waits only for signals or children stays as it is.
    reached := array(select id from conveyor.jobs where id = any (ids) and (
      has_steps is not true or (select bool_or(kind = 'sleep') from conveyor.awaited_steps(id)) is not false) is true);
  else
    reached := conveyor.with_descendants(conveyor.removable_jobs(ids, states, action));
    reached := array(select id from conveyor.jobs where id = any (reached) and (state <> 'active') is true);
  end if;
  reached := coalesce(reached, '{}');
end $$;

-- Locks all that the action reaches, and then applies it to those of `ids` that still match. It returns the jobs that
-- it has changed, those of them that matched or were running, and others that a later batch must leave alone.
create function conveyor.change_jobs(
  action text, ids bigint[], filter jsonb, is_dry_run boolean,
  out reached bigint[], out matching bigint[], out running bigint[], out disowned bigint[]
) language plpgsql
set lock_timeout = '5s' set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  states constant text[] := translate(filter ->> 'states', '[]', '{}');
  keyed bigint[];
  above bigint[];
  changed bigint[];
begin
  select * into reached, keyed, above from conveyor.reach_of(action, ids, states);
  if not is_dry_run then
    perform conveyor.lock_jobs(reached || above, coalesce(keyed, '{}'));
  end if;
  matching := conveyor.matching_among(reached, filter);
  if action = 'clean' and matching <> ids then  -- A child that could not go alone counts as a descendant.
    matching := conveyor.removable_jobs(matching, states, action);
  end if;
  ids := conveyor.common_ids(ids, matching);
  if matching <> reached then  -- One that no longer matches is spared, and so are its descendants.
    reached := (conveyor.reach_of(action, ids, states)).reached;
  end if;
  running := case action when 'cancel' then array(
    select id from conveyor.jobs where id = any (reached) and (state = 'active') is true) else '{}' end;
  disowned := '{}';
  if is_dry_run then
    return;
  end if;

  if action = 'retry' then
    changed := conveyor.restart_with_flows(ids, 'completed' = any (states));
  elsif action = 'retry afresh' then
    changed := conveyor.restart_afresh(ids, 'completed' = any (states));
    disowned := array(select unnest(changed) except select unnest(reached));
  elsif action = 'cancel' then
    perform conveyor.cancel_jobs(ids);
  elsif action = 'promote' then
    update conveyor.jobs set state = 'waiting', run_at = statement_timestamp()
    where id = any (ids) and (has_steps is not true) is true;
    perform conveyor.promote_job(queue_name, id) from conveyor.jobs where id = any (ids) and has_steps is true;
  else
    changed := conveyor.remove_with_flows(ids, states, action);
  end if;
  reached := conveyor.common_ids(reached, coalesce(changed, reached));
end $$;
