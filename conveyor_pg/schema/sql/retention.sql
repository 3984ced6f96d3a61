-- Retention. It sweeps jobs_by_state, name by name, since an index of its own would slow every job.

-- Deletes jobs that ended in one state, after `since` and longer than `retention` ago. It works for
-- about `patience`, and returns where the next call must go on, or a null name once the sweep is done.
-- It also counts the names that it has looked at, and the jobs that are due but must be kept.
create function conveyor.prune_jobs(
  queue text, ending text, retention interval, since timestamptz, patience interval,
  inout at_name text, inout at_time timestamptz, out cutoff timestamptz, out names integer, out kept integer
) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  stop_at timestamptz := clock_timestamp() + patience;
  -- A call cannot stop among the kept jobs of the instant that it began at, as it would gain nothing.
  has_advanced boolean := at_time is null;
  job record;
  parent bigint;
  is_needed boolean := false;
  chunk tid[] := '{}';
  chunk_bytes bigint := 0;
  chunk_size integer := 1;
  set_aside integer;  -- null if all that is due has been counted: see statistics.sql
begin
  cutoff := statement_timestamp() - retention;
  names := 0;
  kept := 0;
  set_aside := case when cutoff > conveyor.counted_until(queue) then 0 end;
  set constraints all immediate;  -- so that the clock also counts an application's deferred triggers
  <<sweep>> loop
    if at_time is null then
      exit when clock_timestamp() > stop_at and at_name is not null;
      select name, finished_at into at_name, at_time from conveyor.jobs
      where state = ending and state <> 'waiting' and queue_name = queue and name > coalesce(at_name, '')
      order by name, finished_at limit 1;
      exit when not found;
      names := names + 1;
      at_time := case when at_time < cutoff then greatest(at_time, since) end;
      continue when at_time is null;
    end if;

    for job in
      select ctid, id, has_steps, finished_at, parent_id, dedup_until,
             ordered and ending = 'failed' and exists (
               select from conveyor.group_pauses_covering(queue, '__all__', j.group_name)
               where hold = conveyor.hold_of_job(j.id) offset 0) as holds_group,
             pg_column_size(data)::bigint + coalesce(pg_column_size(result), 0) + coalesce(pg_column_size(errors), 0)
               + coalesce(pg_column_size(logs), 0) + coalesce(pg_column_size(progress), 0) as bytes
      from conveyor.jobs j
      where state = ending and state <> 'waiting' and queue_name = queue and name = at_name
        and finished_at >= at_time and finished_at < cutoff
      order by finished_at
    loop
      if job.finished_at > at_time then
        at_time := job.finished_at;
        has_advanced := true;
        exit sweep when clock_timestamp() > stop_at;
      end if;
      if job.parent_id is distinct from parent then
        parent := job.parent_id;
        is_needed := conveyor.is_needed_by(parent);
      end if;
      if is_needed or job.holds_group or job.dedup_until > statement_timestamp() then
        kept := kept + 1;
        continue;
      elsif not has_advanced then
        has_advanced := true;
        stop_at := clock_timestamp() + patience;
      end if;
      chunk := chunk || job.ctid;
      chunk_bytes := chunk_bytes + job.bytes;
      if job.has_steps then  -- They go with it, and each counts as 500 bytes of a payload.
        chunk_bytes := chunk_bytes + (select coalesce(sum(500 + coalesce(pg_column_size(result), 0)), 0)
                                      from conveyor.steps where job_id = job.id);
      end if;
      -- Chunks start small, as nothing tells beforehand how long a trigger takes.
      if cardinality(chunk) >= chunk_size or chunk_bytes > 1000000 then
        set_aside := conveyor.delete_unlocked(chunk, set_aside);
        chunk := '{}';
        chunk_bytes := 0;
        chunk_size := least(2 * chunk_size, 64);
        exit sweep when clock_timestamp() > stop_at;
      end if;
    end loop;
    at_time := null;
    has_advanced := true;
  end loop;
  if chunk <> '{}' then
    set_aside := conveyor.delete_unlocked(chunk, set_aside);
  end if;
end $$;

-- A row that has changed since it was read is no longer at that location, and so is left. It sets aside a sample of
-- the jobs that were not yet counted, and takes few from each chunk once `set_aside` is large.
create function conveyor.delete_unlocked(locations tid[], inout set_aside integer)
language plpgsql as $$
begin
  locations := array(select ctid from conveyor.jobs where ctid = any (locations) for update skip locked);
  if set_aside is not null then
    set_aside := set_aside + conveyor.set_endings_aside(locations, case when set_aside > 200 then 1 else 64 end);
  end if;
  delete from conveyor.jobs where ctid = any (locations);
end $$;
