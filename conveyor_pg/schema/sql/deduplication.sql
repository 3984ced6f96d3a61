-- Deduplication: adding a job only if no other holds its key, and running a key's jobs one at a time.
--
-- A key applies to one name in one group, where having no group counts as a group, or else to the whole queue.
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

-- The rows of dedup_keys to lock for a job. Each group has its own, so that tenants do not wait for each
-- other. An add for the whole queue need not lock the other groups' rows: if it misses one of their
-- adds, the result is as if it had come first.
create function conveyor.keys_to_lock(key text, job_group text, spans_queue boolean) returns text[]
language sql immutable as $$
  select case when job_group is null then array[key]
              when spans_queue then array[key, job_group || chr(31) || key] else array[job_group || chr(31) || key] end
$$;

-- A key's jobs are in line, highest rank first and then by id: the one that may run, those that wait
-- for it, one whose window is open, and then the rest, from the last that finished.
create index jobs_by_key on conveyor.jobs (
  queue_name, dedup_key collate "C", coalesce(group_name, ''), name,
  (case when finished_at is not null then greatest(finished_at, dedup_until)
        when state = 'waiting-children' then '9999-01-01T00:00Z' else 'infinity' end) desc, id)
  where dedup_key is not null;

-- The jobs of all groups in one line, as there may be too many groups to look at each.
create index jobs_by_key_across_groups on conveyor.jobs (
  queue_name, dedup_key collate "C",
  (case when finished_at is not null then greatest(finished_at, dedup_until)
        when state = 'waiting-children' then '9999-01-01T00:00Z' else 'infinity' end) desc, id)
  where dedup_key is not null and group_name is not null;

-- The indexes' expression. Queries must have it exactly, and it is inlined into them.
create function conveyor.rank_in_line(state text, finished_at timestamptz, dedup_until timestamptz)
returns timestamptz language sql immutable as $$
  select case when finished_at is not null then greatest(finished_at, dedup_until)
              when state = 'waiting-children' then '9999-01-01T00:00Z' else 'infinity' end
$$;

-- The first in line of one name and group. If `job_name` is null, the first of each name that has no
-- group, and the first of all that have one. With `all_unfinished`, also those that wait behind them.
-- It skips the jobs that rank above `highest`.
create function conveyor.jobs_in_line(
  queue text, wanted text, job_name text, job_group text, all_unfinished boolean default false,
  highest timestamptz default 'infinity'
) returns table (job_id bigint, rank timestamptz) language plpgsql stable rows 1
set enable_seqscan = off set enable_sort = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  this_name text collate "C" := job_name;
  this_group constant text collate "C" := coalesce(case when job_name is not null then job_group end, '');
begin
  loop
    if job_name is null then
      select name into this_name from conveyor.jobs
      where queue_name = queue and dedup_key collate "C" = wanted and coalesce(group_name, '') = this_group
        and name > coalesce(this_name, '')
      order by name, conveyor.rank_in_line(state, finished_at, dedup_until) desc, id limit 1;
      exit when not found;
    end if;
    for job_id, rank in
      select id, conveyor.rank_in_line(state, finished_at, dedup_until) from conveyor.jobs
      where queue_name = queue and dedup_key collate "C" = wanted and coalesce(group_name, '') = this_group
        and name = this_name and conveyor.rank_in_line(state, finished_at, dedup_until) <= highest
      order by 2 desc, id limit case when not all_unfinished then 1 end
    loop
      return next;
      exit when rank < '9999-01-01T00:00Z';
    end loop;
    if job_name is not null then
      return;
    end if;
  end loop;
  for job_id, rank in
    select id, conveyor.rank_in_line(state, finished_at, dedup_until) from conveyor.jobs
    where queue_name = queue and dedup_key collate "C" = wanted and group_name is not null
      and conveyor.rank_in_line(state, finished_at, dedup_until) <= highest
    order by 2 desc, id limit case when not all_unfinished then 1 end
  loop
    return next;
    exit when rank < '9999-01-01T00:00Z';
  end loop;
end $$;

-- The job that holds a key, for one name and group or, if `job_name` is null, for the whole queue.
create function conveyor.job_with_key(queue text, wanted text, job_name text default null, job_group text default null)
returns conveyor.jobs language plpgsql as $$
declare
  job conveyor.jobs;
begin
  select * into job from conveyor.jobs
  where id = (select job_id from conveyor.jobs_in_line(queue, wanted, job_name, job_group) order by rank desc, job_id limit 1)
    and (finished_at is null or dedup_until > clock_timestamp());
  return job;
end $$;

-- The one name that a run's key applies to, or null for every name. A run that gives no scope has
-- the whole queue's.
create function conveyor.name_in_scope(run jsonb) returns text language sql immutable
  return case when run ->> 'dedup_scope' = 'name' then run ->> 'name' end;

create function conveyor.group_of_run(run jsonb) returns text language sql immutable
  return run -> 'groups' ->> 0;

create function conveyor.keys_of_run(run jsonb) returns text[] language sql immutable
  return conveyor.keys_to_lock(run ->> 'dedup_key', conveyor.group_of_run(run), conveyor.name_in_scope(run) is null);

-- Puts a run's job in the place of the key's other jobs. It replaces one
-- that has never started, or else is added. The rest are superseded, and so never start again.
create function conveyor.debounce(queue text, run jsonb, out job conveyor.jobs, out is_duplicate boolean)
language plpgsql as $$
declare
  others bigint[] := array(
    select job_id from conveyor.jobs_in_line(
      queue, run ->> 'dedup_key', conveyor.name_in_scope(run), conveyor.group_of_run(run), true));
  newest bigint;
  must_wait boolean;
  has_expired boolean;
begin
  -- The caller has locked these jobs, but for any that another group has added since.
  if conveyor.name_in_scope(run) is null then
    perform from conveyor.jobs where id = any (others) and (state <> 'completed') is true order by id for no key update;
  end if;
  select max(id) filter (where finished_at is null and claim = 0 and state <> 'active' and not conveyor.is_expired(state, expires_at)),
         bool_or(state = 'active'), bool_or(conveyor.is_expired(state, expires_at)), array_agg(id) filter (where state <> 'completed')
  into newest, must_wait, has_expired, others from conveyor.jobs where id = any (others);
  if has_expired then
    perform conveyor.expire_jobs(others);
  end if;
  is_duplicate := newest is not null;
  if is_duplicate then
    if conveyor.name_in_scope(run) is null then  -- A job that leaves its group takes that group's row with it.
      delete from conveyor.dedup_keys where ctid = any (array(
        select ctid from conveyor.dedup_keys
        where queue_name = queue and job_id = newest and key = (
          select (conveyor.keys_to_lock(dedup_key, group_name, false))[1] from conveyor.jobs
          where id = newest and (group_name <> coalesce(conveyor.group_of_run(run), '')) is true)
        for update skip locked));
    end if;
    update conveyor.jobs
    set (name, data, state, priority, run_at, max_attempts, max_stalls, timeout, backoff, max_backoff, meta,
         has_default_attempts, has_default_stalls, group_name, ordered, skip_failed, expires_at, min_revision) = (
      select n.name, n.data, case when must_wait then 'waiting-children'
                                  when n.run_at > statement_timestamp() then 'delayed' else 'waiting' end,
             n.priority, n.run_at, n.max_attempts, n.max_stalls, n.timeout, n.backoff, n.max_backoff, n.meta,
             n.has_default_attempts, n.has_default_stalls, n.group_name, n.ordered, n.skip_failed, n.expires_at, n.min_revision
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
  spans_groups boolean;
  locked_key text;
  place integer := 0;
begin
  -- A lone duplicate takes no lock, so it does not queue behind other callers' transactions.
  if cardinality(runs) = 1 and not run ? 'dedup_replace' then
    job := conveyor.job_with_key(queue, run ->> 'dedup_key', conveyor.name_in_scope(run), conveyor.group_of_run(run));
    if job.id is not null and not conveyor.is_expired(job.state, job.expires_at) then
      return query select job, true;
      return;
    end if;
  end if;
  insert into conveyor.dedup_keys (queue_name, key)
  select distinct queue, unnest(conveyor.keys_of_run(g)) from unnest(runs) g where g ? 'dedup_key' order by 2
  on conflict (queue_name, key) do update set job_id = null where false;  -- which still locks the row
  perform from conveyor.jobs where id = any (array(
    select job_id from (
      select distinct g ->> 'dedup_key', conveyor.name_in_scope(g),
             case when conveyor.name_in_scope(g) is not null then conveyor.group_of_run(g) end
      from unnest(runs) g where g ? 'dedup_replace') lines (wanted, job_name, job_group),
      conveyor.jobs_in_line(queue, wanted, job_name, job_group, true))) and (state <> 'completed') is true
  order by id for no key update;

  -- Of a batch's debounces of one key, only the first and the last need be written. Updating a row
  -- again and again in one transaction would cost more each time. Groups are judged apart, unless
  -- some key spans them.
  if cardinality(runs) > 2 then
    spans_groups := exists (select from unnest(runs) g where g ? 'dedup_key' and conveyor.name_in_scope(g) is null);
    select range_agg(int4range(n, n + 1)) into overwritten from (
      select n::integer, lag(kind) over of_key = kind and lead(kind) over of_key = kind as is_between
      from unnest(runs) with ordinality given (g, n),
           jsonb_build_array(g -> 'name', g -> 'dedup_scope', g -> 'dedup_replace',
                             case when conveyor.name_in_scope(g) is not null then g -> 'groups' end) kind
      where g ? 'dedup_key'
      window of_key as (partition by g ->> 'dedup_key', case when not spans_groups then conveyor.group_of_run(g) end
                        order by n)) judged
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
      loop  -- A job that has expired must not stand in for a new one, so it is ended here.
        job := conveyor.job_with_key(queue, run ->> 'dedup_key', conveyor.name_in_scope(run), conveyor.group_of_run(run));
        exit when not conveyor.is_expired(job.state, job.expires_at);
        perform from conveyor.jobs where id = job.id for no key update;
        perform conveyor.expire_jobs(array[job.id]);
      end loop;
      is_duplicate := job.id is not null;
      if not is_duplicate then
        added := conveyor.insert_jobs(queue, jsonb_build_array(run));
        select * into job from conveyor.jobs where id = added[1];
      end if;
    end if;
    if conveyor.name_in_scope(run) is null and job.dedup_scope is null and (not is_duplicate or run ? 'dedup_replace') then
      update conveyor.jobs set dedup_scope = 'queue' where id = job.id;
    end if;
    if job.group_name is distinct from conveyor.group_of_run(run) then  -- No job would delete this group's row.
      delete from conveyor.dedup_keys where (queue_name, key) = (queue, (conveyor.keys_of_run(run))[2]) and job_id is null;
    end if;
    foreach locked_key in array conveyor.keys_of_run(run) loop
      update conveyor.dedup_keys set job_id = job.id
      where (queue_name, key) = (queue, locked_key) and (not is_duplicate or job_id is null);
    end loop;
    return next;
  end loop;
end $$;
revoke execute on function conveyor.add_deduplicated_jobs from public;

-- The job that this one must wait for: the first in line for its key. Two ordered jobs of one group
-- never run together anyway, and the earlier would wait for ever if it waited for the later.
create function conveyor.job_ahead(job conveyor.jobs) returns bigint language sql stable as $$
  select job_id from (
    select job_id
    from conveyor.jobs_in_line(job.queue_name, job.dedup_key, case when job.dedup_scope is null then job.name end, job.group_name)
    order by rank desc, job_id limit 1) first
  where job_id <> job.id and case when job.ordered and job_id > job.id then not exists (
    select from conveyor.jobs where id = job_id and (ordered and group_name = job.group_name) is true) else true end
$$;

-- Who may go next once a job has let go of its key: the first that waits in that job's own name and
-- group, and the first that wait in the whole queue.
create function conveyor.next_in_line(queue text, wanted text, job_name text, job_group text) returns setof bigint
language sql stable as $$
  select job_id from conveyor.rank_in_line('waiting-children', null, null) waiting, unnest(array[job_name, null]) scope,
                     conveyor.jobs_in_line(queue, wanted, scope, job_group, false, waiting)
  where rank = waiting
$$;
