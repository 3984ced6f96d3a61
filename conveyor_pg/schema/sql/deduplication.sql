-- Deduplication: adding a job only if no other holds its key.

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

-- Returns a row for each job given: the new job, or the one that it duplicates. Each run with a
-- key is one job. It locks the keys in sorted order, and then the row of each job that it replaces.
create function conveyor.add_deduplicated_jobs(queue text, chunks text)
returns table (job conveyor.jobs, is_duplicate boolean) language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  runs jsonb[] := array(
    select jsonb_array_elements(chunk::jsonb) from string_to_table(chunks collate "C", chr(10)) chunk);
  run jsonb := runs[1];
  added bigint[];
begin
  -- A lone duplicate takes no lock, so it does not queue behind other callers' transactions.
  if cardinality(runs) = 1 and not run ? 'dedup_replace' then
    job := conveyor.job_with_key(queue, run ->> 'dedup_key');
    if job.id is not null then
      return query select job, true;
      return;
    end if;
  end if;
  insert into conveyor.dedup_keys (queue_name, key)
  select distinct queue, g ->> 'dedup_key' from unnest(runs) g where g ? 'dedup_key' order by 2
  on conflict (queue_name, key) do update set job_id = null where false;  -- which still locks the row

  foreach run in array runs loop
    job := conveyor.job_with_key(queue, run ->> 'dedup_key');
    if job.id is not null and run ? 'dedup_replace' then
      update conveyor.jobs
      set (name, data, state, priority, run_at, max_attempts, max_stalls, timeout, backoff, max_backoff, meta,
           has_default_attempts, has_default_stalls) = (
        select n.name, n.data, case when n.run_at > statement_timestamp() then 'delayed' else 'waiting' end,
               n.priority, n.run_at, n.max_attempts, n.max_stalls, n.timeout, n.backoff, n.max_backoff, n.meta,
               n.has_default_attempts, n.has_default_stalls
        from conveyor.jobs_in(queue, jsonb_build_array(run)) n)
      where id = job.id and (state in ('waiting', 'delayed') and claim = 0) is true
      returning * into job;
    end if;
    if job.id is not null then
      return query select job, true;
      continue;
    end if;
    added := conveyor.insert_jobs(queue, jsonb_build_array(run));
    update conveyor.dedup_keys set job_id = added[1] where (queue_name, key) = (queue, run ->> 'dedup_key');
    return query select j, false from conveyor.jobs j where id = any (added) order by id;
  end loop;
end $$;
revoke execute on function conveyor.add_deduplicated_jobs from public;
