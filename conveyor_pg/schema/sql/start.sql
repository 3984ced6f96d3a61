-- The two writes of every job's life: making it active, and completing it. One statement can do both, as a
-- busy worker asks for both in each call, and preparing a statement on jobs costs more than writing a row.
--
-- Release 0.1 decodes a claimed job's details strictly, so they may have only fields of 0.1's Job. The
-- job itself can gain an element at its end.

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

-- It is not inlined, so a claim of jobs that have none of these does not prepare it. Release 0.1 never
-- claims a job that expires.
create function conveyor.claim_details(meta jsonb, dedup_key text, expires_at timestamptz) returns text
language plpgsql stable as $$
begin
  return jsonb_strip_nulls(jsonb_build_object('meta', meta, 'dedup_key', dedup_key, 'expires_at',
    case when expires_at < '9001-01-01T00:00Z' then extract(epoch from expires_at) end))::text;
end $$;

-- Starts the jobs that a claim has locked, and completes those of `ids` that this worker still owns and nobody
-- else has locked. Returns the fields of each that it started, and a null for each that it completed.
--
-- `ids` are in order, so width_bucket() finds a job's place by bisection. `results` is null when no job returned anything.
create function conveyor.write_jobs(
  worker text, taken tid[], started timestamptz, job_options jsonb,
  ids bigint[] default null, claims bigint[] default null, results jsonb default null
) returns text[] language plpgsql as $$
declare
  started_epoch constant text := date_part('epoch', started);
  is_unwatched constant boolean := conveyor.is_unwatched();
  written text[];
begin
  if job_options is not null then
    taken := taken || conveyor.apply_definitions(job_options, taken);
  end if;
  -- A reply is one value, so it carries small payloads only. Each travels as a string, which
  -- lets one that Python cannot decode fail alone. concat() is faster than json_build_array().
  with updated as (
    update conveyor.jobs
    set state = case when state = 'active' then conveyor.constant_state('completed') else conveyor.constant_state('active') end,
        worker_id = worker,
        claim = case when state = 'active' then claim else claim + 1 end,
        attempt = case when state = 'active' then attempt else least(attempt, 1000000000) + 1 end,
        started_at = case when state = 'active' then started_at else started end,
        finished_at = case when state = 'active' then statement_timestamp() end,
        result = case when results is not null and state = 'active' then nullif(results -> (width_bucket(id, ids) - 1), 'null') end,
        quiet_toggle = quiet_toggle <> (is_unwatched and (parent_id is null and is_key_shared is not true or state <> 'active'))
    where ctid = any (taken || array(
      select ctid from conveyor.jobs
      where id = any (ids) and (state = 'active' and claim = claims[width_bucket(id, ids)] and worker_id = worker) is true
      for no key update skip locked))
    returning case when finished_at is null then concat_ws(',', priority, id, claim, to_json(name::text), attempt, max_attempts,
      stalls, max_stalls, date_part('epoch', created_at), date_part('epoch', run_at),
      started_epoch, coalesce(date_part('epoch', timeout)::text, '0'), coalesce(parent_id::text, '0'),
      case when errors is null and progress is null and on_child_failure is null
            and pg_column_compression(data) is null and pg_column_size(data) <= 8192
           then to_json(data::text) else 'null' end,
      case when dedup_key is not null or expires_at is not null then conveyor.claim_details(meta, dedup_key, expires_at)
           when meta is not null then '{"meta":' || meta::text || '}'
           when group_name is not null then 'null' end,
      to_json(group_name), case when ordered then 'true' end) end as fields)
  select array(select fields from updated) into written;
  return written;
end $$;

-- The started jobs as JSON arrays, with commas between them.
create function conveyor.started_jobs(written text[]) returns text language sql stable
  return '[' || array_to_string(written, '],[') || ']';

create function conveyor.start_jobs(who conveyor.claimant, taken tid[], started timestamptz) returns text language sql
  return conveyor.started_jobs(conveyor.write_jobs(who.worker, taken, started, who.job_options));

-- Returns whether every one was recorded.
create function conveyor.complete_jobs(worker text, ids bigint[], claims bigint[], results jsonb) returns boolean language plpgsql as $$
begin
  return cardinality(conveyor.write_jobs(worker, '{}', null, null, ids, claims, results)) = cardinality(ids);
end $$;
