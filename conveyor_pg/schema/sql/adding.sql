-- Adding jobs for the Python API. Jobs travel as a JSON array of groups: the name and options
-- once, then `data`, an array with a payload for each job.

-- The casts check each value once for its group. OFFSET 0 keeps them from being repeated for each job.
create function conveyor.jobs_in(queue text, groups jsonb) returns table (
  data jsonb, queue_name conveyor.label, name conveyor.label, state conveyor.job_state, priority integer,
  created_at conveyor.moment, run_at conveyor.moment, max_attempts conveyor.allowance,
  max_stalls conveyor.allowance, timeout conveyor.span, backoff conveyor.span, max_backoff conveyor.span,
  parent_id bigint, on_child_failure text, dedup_key text, dedup_until timestamptz, meta conveyor.meta
) language sql stable as $$
  select jsonb_array_elements(data), queue_name, name, state, priority, created_at, run_at, max_attempts,
         max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta
  from (
    select data, coalesce(queue_name, queue)::conveyor.label as queue_name, name::conveyor.label,
           case when on_child_failure is null then 'waiting' else 'waiting-children' end::conveyor.job_state as state,
           coalesce(priority, 0) as priority, statement_timestamp()::conveyor.moment as created_at,
           coalesce(run_at, statement_timestamp() + make_interval(secs => delay),
                    statement_timestamp())::conveyor.moment as run_at,
           coalesce(max_attempts, 10)::conveyor.allowance as max_attempts,
           coalesce(max_stalls, 3)::conveyor.allowance as max_stalls,
           make_interval(secs => timeout)::conveyor.span as timeout,
           make_interval(secs => backoff)::conveyor.span as backoff,
           make_interval(secs => max_backoff)::conveyor.span as max_backoff, parent_id, on_child_failure,
           dedup_key, statement_timestamp() + make_interval(secs => dedup_window) as dedup_until,
           meta::conveyor.meta
    from jsonb_to_recordset(groups) g (
      queue_name text, name text, data jsonb, priority integer, delay float8, run_at timestamptz,
      max_attempts integer, max_stalls integer, timeout float8, backoff float8, max_backoff float8,
      parent_id bigint, on_child_failure text, dedup_key text, dedup_window float8, meta jsonb)
    offset 0) checked
$$;

-- Returns the ids, which rise in the order given.
create function conveyor.insert_jobs(queue text, groups jsonb) returns bigint[] language plpgsql as $$
declare
  ids bigint[];
begin
  with added as (
    insert into conveyor.jobs (data, queue_name, name, state, priority, created_at, run_at, max_attempts,
      max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta)
    select * from conveyor.jobs_in(queue, groups)
    returning id)
  select array_agg(id) into ids from added;
  return ids;
end $$;

-- What an add returns: [the time in microseconds, the ids].
create function conveyor.receipt(ids bigint[]) returns text language sql stable
  return '[' || (extract(epoch from statement_timestamp()) * 1000000)::bigint::text || ','
         || array_to_json(ids)::text || ']';

-- For a flow, or a batch too large for one jsonb value: `chunks` has an array of groups on each
-- line. In a flow, a group's `parent` is the position of an earlier job.
create function conveyor.insert_chunks(queue text, chunks text, is_flow boolean) returns bigint[]
language plpgsql as $$
declare
  chunk text;
  one jsonb;
  added bigint;
  ids bigint[] := '{}';
begin
  foreach chunk in array string_to_array(chunks collate "C", chr(10)) loop
    if not is_flow then
      ids := ids || conveyor.insert_jobs(queue, chunk::jsonb);
      continue;
    end if;
    for one in select jsonb_array_elements(chunk::jsonb) loop
      one := one || jsonb_build_object('parent_id', ids[(one -> 'parent')::integer]);
      foreach added in array conveyor.insert_jobs(queue, jsonb_build_array(one)) loop
        ids[cardinality(ids) + 1] := added;  -- in place, where || would copy the array each time
      end loop;
    end loop;
  end loop;
  return ids;
end $$;

-- A key names its latest job, and counts while that job is unfinished or inside its window. Keys
-- have a table of their own so that no change to a job's state can violate anything.
create table conveyor.dedup_keys (
  queue_name text collate "C",
  key        text collate "C",
  job_id     bigint,
  primary key (queue_name, key)
);
comment on table conveyor.dedup_keys is 'conveyor-pg: private; the latest job of each dedup_key';

create function conveyor.job_with_key(queue text, wanted text) returns conveyor.jobs language plpgsql as $$
declare
  job conveyor.jobs;
begin
  select * into job from conveyor.jobs
  where id = (select job_id from conveyor.dedup_keys where (queue_name, key) = (queue, wanted))
    and (finished_at is null or dedup_until > clock_timestamp());
  return job;
end $$;

-- Returns a row for each job given: the new job, or the one that it duplicates. Each group with a
-- key is one job. Locks, in order: keys, sorted; then the row of a job that is being replaced.
create function conveyor.add_deduplicated_jobs(queue text, chunks text)
returns table (job conveyor.jobs, is_duplicate boolean) language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  groups jsonb[] := array(
    select jsonb_array_elements(chunk::jsonb) from string_to_table(chunks collate "C", chr(10)) chunk);
  one jsonb := groups[1];
  added bigint[];
begin
  -- A lone duplicate takes no lock, so it does not queue behind other callers' transactions.
  if cardinality(groups) = 1 and not one ? 'dedup_replace' then
    job := conveyor.job_with_key(queue, one ->> 'dedup_key');
    if job.id is not null then
      return query select job, true;
      return;
    end if;
  end if;
  insert into conveyor.dedup_keys (queue_name, key)
  select distinct queue, g ->> 'dedup_key' from unnest(groups) g where g ? 'dedup_key' order by 2
  on conflict (queue_name, key) do update set job_id = null where false;  -- which still locks the row

  foreach one in array groups loop
    job := conveyor.job_with_key(queue, one ->> 'dedup_key');
    if job.id is not null and one ? 'dedup_replace' then
      update conveyor.jobs
      set (name, data, state, priority, run_at, max_attempts, max_stalls, timeout, backoff, max_backoff, meta) = (
        select n.name, n.data, case when n.run_at > statement_timestamp() then 'delayed' else 'waiting' end,
               n.priority, n.run_at, n.max_attempts, n.max_stalls, n.timeout, n.backoff, n.max_backoff, n.meta
        from conveyor.jobs_in(queue, jsonb_build_array(one)) n)
      where id = job.id and (state in ('waiting', 'delayed') and claim = 0) is true
      returning * into job;
    end if;
    if job.id is not null then
      return query select job, true;
      continue;
    end if;
    added := conveyor.insert_jobs(queue, jsonb_build_array(one));
    update conveyor.dedup_keys set job_id = added[1] where (queue_name, key) = (queue, one ->> 'dedup_key');
    return query select j, false from conveyor.jobs j where id = any (added) order by id;
  end loop;
end $$;
revoke execute on function conveyor.add_deduplicated_jobs from public;

-- A job as the Python API reads it. JSON is text, so that a value which Python cannot hold fails
-- alone. A brief one has nothing large: of its errors, the last without its traceback.
create function conveyor.job_fields(j conveyor.jobs, is_brief boolean default false) returns table (
  id bigint, queue_name text, name text, data text, state text, priority integer, attempt integer,
  max_attempts integer, created_at timestamptz, run_at timestamptz, started_at timestamptz,
  stalls integer, finished_at timestamptz, parent_id bigint, dedup_key text, result text, errors text,
  progress text, logs text, meta text
) language sql stable as $$
  select j.id, j.queue_name::text, j.name::text, case when not is_brief then j.data::text end, j.state::text,
         j.priority, j.attempt, j.max_attempts::integer, j.created_at::timestamptz, j.run_at::timestamptz,
         -- These two have no domain, which would slow every claim, and Python has no infinity.
         case when isfinite(j.started_at) then j.started_at end, j.stalls,
         case when isfinite(j.finished_at) then j.finished_at end, j.parent_id, j.dedup_key,
         case when not is_brief then j.result::text end,
         case when not is_brief then j.errors::text
              when jsonb_typeof(j.errors -> -1) = 'object' then '[' || ((j.errors -> -1) - 'traceback')::text || ']' end,
         case when not is_brief then j.progress::text end, case when not is_brief then j.logs::text end, j.meta::text
$$;
