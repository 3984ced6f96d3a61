-- A job as the Python API reads it. JSON is sent as text, so that a value which Python cannot hold
-- fails alone. A brief job has nothing large, and of its errors only the last, without its traceback.
--
-- Release 0.1 reads every column by position, so none can be added while it may still be running.
-- Until then, a statement reads a new field from the table itself.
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
