-- Deduplication: adding a job only if no other holds its key, and running a key's jobs one at a time.
--
-- A key has two unfinished jobs after a debounce of a running job, or a retry by hand. The one that
-- must wait does so as a parent does, in waiting-children, where no claim looks. See flows.sql.

-- Whoever gives a key an unfinished job first locks its row here, whatever the job's name. Keys
-- have a table of their own so that no change to a job's state can violate anything.
create table conveyor.dedup_keys (
  queue_name text collate "C",
  key        text collate "C",
  job_id     bigint,  -- the row is deleted with this job
  primary key (queue_name, key)
);
comment on table conveyor.dedup_keys is 'conveyor-pg: private; the latest job of each dedup_key';

-- A key's jobs are in line, highest rank first and then by id: the one that may run, those that wait
-- for it, one whose window is open, and then the rest, from the last that finished.
create index jobs_by_key on conveyor.jobs (
  queue_name, dedup_key collate "C", name,
  (case when finished_at is not null then greatest(finished_at, dedup_until)
        when state = 'waiting-children' then '9999-01-01T00:00Z' else 'infinity' end) desc, id)
  where dedup_key is not null;

-- The index's expression. Queries must have it exactly, and it is inlined into them.
create function conveyor.rank_in_line(state text, finished_at timestamptz, dedup_until timestamptz)
returns timestamptz language sql immutable as $$
  select case when finished_at is not null then greatest(finished_at, dedup_until)
              when state = 'waiting-children' then '9999-01-01T00:00Z' else 'infinity' end
$$;

-- The first in line of one name, or of each name if `job_name` is null. With `all_unfinished`, also
-- those that wait behind it.
create function conveyor.jobs_in_line(queue text, wanted text, job_name text, all_unfinished boolean default false)
returns table (job_id bigint, rank timestamptz) language plpgsql stable rows 1
set enable_seqscan = off set enable_sort = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  this_name text collate "C" := job_name;
begin
  loop
    if job_name is null then
      select name into this_name from conveyor.jobs
      where queue_name = queue and dedup_key collate "C" = wanted and name > coalesce(this_name, '')
      order by name, conveyor.rank_in_line(state, finished_at, dedup_until) desc, id limit 1;
      exit when not found;
    end if;
    for job_id, rank in
      select id, conveyor.rank_in_line(state, finished_at, dedup_until) from conveyor.jobs
      where queue_name = queue and dedup_key collate "C" = wanted and name = this_name
      order by 2 desc, id limit case when not all_unfinished then 1 end
    loop
      return next;
      exit when rank < '9999-01-01T00:00Z';
    end loop;
    exit when job_name is not null;
  end loop;
end $$;

-- The job that holds a key, for one name or, if `job_name` is null, for the whole queue.
create function conveyor.job_with_key(queue text, wanted text, job_name text default null)
returns conveyor.jobs language plpgsql as $$
declare
  job conveyor.jobs;
begin
  select * into job from conveyor.jobs
  where id = (select job_id from conveyor.jobs_in_line(queue, wanted, job_name) order by rank desc, job_id limit 1)
    and (finished_at is null or dedup_until > clock_timestamp());
  return job;
end $$;

-- The one name that a run's key applies to, or null for every name. A run that gives no scope has
-- the whole queue's.
create function conveyor.name_in_scope(run jsonb) returns text language sql immutable
  return case when run ->> 'dedup_scope' = 'name' then run ->> 'name' end;

-- Puts a run's job in the place of the key's other jobs, which the caller has locked. It replaces one
-- that has never started, or else is added. The rest are superseded, and so never start again.
create function conveyor.debounce(queue text, run jsonb, out job conveyor.jobs, out is_duplicate boolean)
language plpgsql as $$
declare
  others bigint[] := array(
    select job_id from conveyor.jobs_in_line(queue, run ->> 'dedup_key', conveyor.name_in_scope(run), true));
  newest bigint;
  must_wait boolean;
begin
  select max(id) filter (where finished_at is null and claim = 0 and state <> 'active'), bool_or(state = 'active'),
         array_agg(id) filter (where state <> 'completed')
  into newest, must_wait, others from conveyor.jobs where id = any (others);
  is_duplicate := newest is not null;
  if is_duplicate then
    update conveyor.jobs
    set (name, data, state, priority, run_at, max_attempts, max_stalls, timeout, backoff, max_backoff, meta,
         has_default_attempts, has_default_stalls) = (
      select n.name, n.data, case when must_wait then 'waiting-children'
                                  when n.run_at > statement_timestamp() then 'delayed' else 'waiting' end,
             n.priority, n.run_at, n.max_attempts, n.max_stalls, n.timeout, n.backoff, n.max_backoff, n.meta,
             n.has_default_attempts, n.has_default_stalls
      from conveyor.jobs_in(queue, jsonb_build_array(run)) n),
        is_key_shared = case when must_wait then true else is_key_shared end
    where id = newest returning * into job;
  else
    newest := (conveyor.insert_jobs(queue, jsonb_build_array(run)))[1];
    if must_wait then
      update conveyor.jobs set state = 'waiting-children', is_key_shared = true where id = newest;
    end if;
    select * into job from conveyor.jobs where id = newest;
  end if;
  if others <> array[newest] then
    update conveyor.jobs
    set superseded_by = newest, is_key_shared = case when state = 'active' then true end,
        state = case when state in ('active', 'failed') then state else 'cancelled' end,
        finished_at = case when state <> 'active' then coalesce(finished_at, statement_timestamp()) end
    where id = any (array_remove(others, newest)) and superseded_by is null;
  end if;
end $$;

-- Returns a row for each job given: the new job, or the one that it duplicates. Each run with a
-- key is one job. It locks the keys in sorted order, and then the jobs that it debounces, by id.
create function conveyor.add_deduplicated_jobs(queue text, chunks text)
returns table (job conveyor.jobs, is_duplicate boolean) language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  runs jsonb[] := array(
    select jsonb_array_elements(chunk::jsonb) from string_to_table(chunks collate "C", chr(10)) chunk);
  run jsonb := runs[1];
  added bigint[];
  debounced record;
  overwritten int4multirange;
  place integer := 0;
begin
  -- A lone duplicate takes no lock, so it does not queue behind other callers' transactions.
  if cardinality(runs) = 1 and not run ? 'dedup_replace' then
    job := conveyor.job_with_key(queue, run ->> 'dedup_key', conveyor.name_in_scope(run));
    if job.id is not null then
      return query select job, true;
      return;
    end if;
  end if;
  insert into conveyor.dedup_keys (queue_name, key)
  select distinct queue, g ->> 'dedup_key' from unnest(runs) g where g ? 'dedup_key' order by 2
  on conflict (queue_name, key) do update set job_id = null where false;  -- which still locks the row
  perform from conveyor.jobs where id = any (array(
    select job_id from unnest(runs) g, conveyor.jobs_in_line(queue, g ->> 'dedup_key', conveyor.name_in_scope(g), true)
    where g ? 'dedup_replace')) and (state <> 'completed') is true
  order by id for no key update;

  -- Of a batch's debounces of one key, only the first and the last need be written. Updating a row
  -- again and again in one transaction would cost more each time.
  if cardinality(runs) > 2 then
    select range_agg(int4range(n, n + 1)) into overwritten from (
      select n::integer, lag(kind) over of_key = kind and lead(kind) over of_key = kind as is_between
      from unnest(runs) with ordinality given (g, n),
           jsonb_build_array(g -> 'name', g -> 'dedup_scope', g -> 'dedup_replace') kind
      where g ? 'dedup_key'
      window of_key as (partition by g ->> 'dedup_key' order by n)) judged
    where is_between;
  end if;

  foreach run in array runs loop
    place := place + 1;
    if not run ? 'dedup_key' then
      added := conveyor.insert_jobs(queue, jsonb_build_array(run));
      return query select j, false from conveyor.jobs j where id = any (added) order by id;
      continue;
    elsif run ? 'dedup_replace' and (overwritten @> place) is not true then
      debounced := conveyor.debounce(queue, run);
      job := debounced.job;
      is_duplicate := debounced.is_duplicate;
    else
      job := conveyor.job_with_key(queue, run ->> 'dedup_key', conveyor.name_in_scope(run));
      is_duplicate := job.id is not null;
      if not is_duplicate then
        added := conveyor.insert_jobs(queue, jsonb_build_array(run));
        select * into job from conveyor.jobs where id = added[1];
      end if;
    end if;
    if conveyor.name_in_scope(run) is null and job.dedup_scope is null and (not is_duplicate or run ? 'dedup_replace') then
      update conveyor.jobs set dedup_scope = 'queue' where id = job.id;
    end if;
    update conveyor.dedup_keys set job_id = job.id
    where (queue_name, key) = (queue, run ->> 'dedup_key') and (not is_duplicate or job_id is null);
    return next;
  end loop;
end $$;
revoke execute on function conveyor.add_deduplicated_jobs from public;

-- The job that is first in line for this job's key, unless that is the job itself.
create function conveyor.job_ahead(job conveyor.jobs) returns bigint language sql stable as $$
  select nullif(job_id, job.id)
  from conveyor.jobs_in_line(job.queue_name, job.dedup_key, case when job.dedup_scope is null then job.name end)
  order by rank desc, job_id limit 1
$$;
