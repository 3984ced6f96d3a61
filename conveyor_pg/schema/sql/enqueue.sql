-- Adding jobs for the Python API. Jobs travel as a JSON array of runs. A run is a series of jobs
-- that differ only in their payloads: it has the name and options once, and the array `data`.
-- If any has a group, the array `groups` has each one's, or null.

-- The casts check each value once for its run. OFFSET 0 keeps them from being repeated for each job.
create function conveyor.jobs_in(queue text, runs jsonb) returns table (
  data jsonb, queue_name conveyor.label, name conveyor.label, state conveyor.job_state, priority integer,
  created_at conveyor.moment, run_at conveyor.moment, max_attempts conveyor.allowance,
  max_stalls conveyor.allowance, timeout conveyor.span, backoff conveyor.span, max_backoff conveyor.span,
  parent_id bigint, on_child_failure text, dedup_key text, dedup_until timestamptz, meta conveyor.meta,
  has_default_attempts boolean, has_default_stalls boolean, group_name text, ordered boolean, skip_failed boolean,
  expires_at timestamptz, min_revision smallint
) language sql stable as $$
  select jsonb_array_elements(data), queue_name, name, state, priority, created_at, run_at, max_attempts,
         max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta,
         has_default_attempts, has_default_stalls, jsonb_array_elements_text(groups), ordered, skip_failed,
         expires_at, case when expires_at is not null then 2::smallint end
  from (
    select data, coalesce(queue_name, queue)::conveyor.label as queue_name, name::conveyor.label,
           case when on_child_failure is null then 'waiting' else 'waiting-children' end::conveyor.job_state as state,
           coalesce(priority, 0) as priority, statement_timestamp()::conveyor.moment as created_at,
           coalesce(run_at, statement_timestamp() + make_interval(secs => delay),
                    statement_timestamp())::conveyor.moment as run_at,
           coalesce(max_attempts, conveyor.default_max_attempts())::conveyor.allowance as max_attempts,
           coalesce(max_stalls, conveyor.default_max_stalls())::conveyor.allowance as max_stalls,
           make_interval(secs => timeout)::conveyor.span as timeout,
           make_interval(secs => backoff)::conveyor.span as backoff,
           make_interval(secs => max_backoff)::conveyor.span as max_backoff, parent_id, on_child_failure,
           dedup_key, statement_timestamp() + make_interval(secs => dedup_window) as dedup_until,
           meta::conveyor.meta, max_attempts is null as has_default_attempts, max_stalls is null as has_default_stalls,
           groups, ordered is true as ordered, skip_failed is true as skip_failed,
           least(expires_at, statement_timestamp() + make_interval(secs => expires)) as expires_at
    from jsonb_to_recordset(runs) g (
      queue_name text, name text, data jsonb, priority integer, delay float8, run_at timestamptz,
      max_attempts integer, max_stalls integer, timeout float8, backoff float8, max_backoff float8,
      parent_id bigint, on_child_failure text, dedup_key text, dedup_window float8, meta jsonb,
      groups jsonb, ordered boolean, skip_failed boolean, expires float8, expires_at timestamptz)
    offset 0) checked
$$;

-- Returns the ids, which rise in the order given. An argument cannot be renamed under producers that
-- are calling the function, so `runs` is an alias.
create function conveyor.insert_jobs(queue text, groups jsonb) returns bigint[] language plpgsql as $$
declare
  runs alias for groups;
  ids bigint[];
begin
  with added as (
    insert into conveyor.jobs (data, queue_name, name, state, priority, created_at, run_at, max_attempts,
      max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta,
      has_default_attempts, has_default_stalls, group_name, ordered, skip_failed, expires_at, min_revision)
    select * from conveyor.jobs_in(queue, runs)
    returning id)
  select array_agg(id) into ids from added;
  return ids;
end $$;

-- What an add returns: [the time in microseconds, the ids].
create function conveyor.receipt(ids bigint[]) returns text language sql stable
  return '[' || (extract(epoch from statement_timestamp()) * 1000000)::bigint::text || ','
         || array_to_json(ids)::text || ']';

-- The usual add, of one job with no other options. Most of what an add costs is the preparing of its columns.
create function conveyor.insert_job(
  queue text, job_name text, payload jsonb, its_priority integer, attempts integer, its_meta jsonb, its_group text, is_ordered boolean
) returns text language plpgsql as $$
declare
  added bigint;
begin
  insert into conveyor.jobs (queue_name, name, data, priority, max_attempts, max_stalls, has_default_attempts,
                             has_default_stalls, meta, group_name, ordered)
  values (queue, job_name, payload, its_priority, coalesce(attempts, conveyor.default_max_attempts()),
          conveyor.default_max_stalls(), attempts is null, true, its_meta, its_group, is_ordered)
  returning id into added;
  return conveyor.receipt(array[added]);
end $$;

-- For the adds of several callers, who tell their jobs apart by position.
create function conveyor.insert_merged_jobs(runs jsonb, expected integer) returns text language plpgsql as $$
declare
  ids constant bigint[] := conveyor.insert_jobs(null, runs);
begin
  if cardinality(ids) is distinct from expected then
    raise exception 'a trigger skipped one of these jobs';
  end if;
  return conveyor.receipt(ids);
end $$;

-- `chunks` has an array of runs on each line. A run's `parent` is the position of an earlier job, and the
-- jobs of a run that has none are children of `above`.
create function conveyor.insert_flows(chunks text, above bigint) returns bigint[] language plpgsql as $$
declare
  chunk text;
  run jsonb;
  added bigint;
  ids bigint[] := '{}';
begin
  foreach chunk in array string_to_array(chunks collate "C", chr(10)) loop
    for run in select jsonb_array_elements(chunk::jsonb) loop
      run := run || jsonb_build_object('parent_id', coalesce(ids[(run -> 'parent')::integer], above));
      foreach added in array conveyor.insert_jobs(null, jsonb_build_array(run)) loop
        ids[cardinality(ids) + 1] := added;  -- in place, where || would copy the array each time
      end loop;
    end loop;
  end loop;
  return ids;
end $$;

-- For a flow, or a batch too large for one jsonb value.
create function conveyor.insert_chunks(queue text, chunks text, is_flow boolean) returns bigint[]
language plpgsql as $$
declare
  chunk text;
  ids bigint[] := '{}';
begin
  if is_flow then
    return conveyor.insert_flows(chunks, null);
  end if;
  foreach chunk in array string_to_array(chunks collate "C", chr(10)) loop
    ids := ids || conveyor.insert_jobs(queue, chunk::jsonb);
  end loop;
  return ids;
end $$;
