-- Reading the fields of jobs that can be large, a bounded amount at a time.

-- The fields `wanted` of the first jobs in `ids`, as many as fit in `max_bytes`, and always the first job
-- if `at_least_one`. Any other field comes along if it is tiny, and is otherwise named in `left_out`.
-- A stored size says little of a compressed value, so the text itself is counted.
create function conveyor.read_payloads(ids bigint[], wanted text[], max_bytes integer, at_least_one boolean)
returns table (job_id bigint, data text, result text, errors text, progress text, logs text, left_out text[])
language plpgsql stable set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  room bigint := max_bytes;
begin
  foreach job_id in array coalesce(ids, '{}') loop
    select case when 'data' <> all (unsent) then j.data::text end, case when 'result' <> all (unsent) then j.result::text end,
           case when 'errors' <> all (unsent) then j.errors::text end,
           case when 'progress' <> all (unsent) then j.progress::text end,
           case when 'logs' <> all (unsent) then j.logs::text end, unsent
    into data, result, errors, progress, logs, left_out
    from conveyor.jobs j, lateral (
      select array(select field from (values ('data', j.data), ('result', j.result), ('errors', j.errors),
                                             ('progress', j.progress), ('logs', j.logs)) fields (field, value)
                   where field <> all (wanted) and (pg_column_size(value) > 256 or pg_column_compression(value) is not null))
      offset 0) large (unsent)
    where id = job_id;
    -- The constant stands for the rest of the job.
    room := room - 500 - coalesce(octet_length(data), 0) - coalesce(octet_length(result), 0)
            - coalesce(octet_length(errors), 0) - coalesce(octet_length(progress), 0) - coalesce(octet_length(logs), 0);
    exit when room < 0 and not at_least_one;
    return next;
    exit when room < 0;
    at_least_one := false;
  end loop;
end $$;

-- A parent's children, in the order added.
create function conveyor.child_ids(parent bigint) returns bigint[] language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return array(select id from (select id from conveyor.jobs where parent_id = parent offset 0) children order by id);
end $$;

-- For each parent and state that has any: how many children, up to `most`, and the first few of them.
create function conveyor.children_by_state(parents bigint[], states text[], shown integer, most integer)
returns table (parent bigint, its_state text, total bigint, ids bigint[]) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return query
    select above, wanted, counted.children, array(
      select id from (select id from conveyor.jobs where parent_id = above and state = wanted limit 500) any_few
      order by id limit shown)
    from unnest(parents) above, unnest(states) wanted, lateral (
      select count(*) from (select from conveyor.jobs where parent_id = above and state = wanted limit most) each
    ) counted (children)
    where counted.children > 0;
end $$;
