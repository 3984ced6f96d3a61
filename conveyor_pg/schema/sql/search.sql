-- Finding jobs. A filter is a JSON object, which _ops/search/scan.py writes. Statements are planned for
-- each call, so the conditions that a filter lacks fold away. Nothing here takes a lock.

-- The type of a job's last error. A failed job always has one, so that each belongs to some cause.
create function conveyor.error_type(j conveyor.jobs) returns text language sql immutable as $$
  select case when j.errors -> -1 ->> 'type' ~ '\S' then j.errors -> -1 ->> 'type'
              when j.state = 'failed' then 'Unknown' end
$$;

-- When a job finished or, if it has not, was added.
create function conveyor.job_time(j conveyor.jobs) returns timestamptz language sql immutable as $$
  select case when j.state in ('completed', 'failed', 'cancelled') then j.finished_at else j.created_at end
$$;

-- The one definition of a match. The cheap conditions come first.
create function conveyor.job_matches(j conveyor.jobs, filter jsonb) returns boolean language sql stable as $$
  select (not filter ? 'states' or filter -> 'states' ? j.state)
     and (not filter ? 'queue_name' or j.queue_name = filter ->> 'queue_name')
     and (not filter ? 'job_name' or j.name = filter ->> 'job_name')
     and (not filter ? 'group' or (j.group_name = filter ->> 'group') is true)
     and (not filter ? 'parent_id' or (j.parent_id = (filter -> 'parent_id')::bigint) is true)
     and (not filter ? 'since' or conveyor.job_time(j) >= to_timestamp((filter -> 'since')::float8))
     and (not filter ? 'until' or conveyor.job_time(j) <= to_timestamp((filter -> 'until')::float8))
     and (not filter ? 'meta' or (j.meta @> (filter -> 'meta')) is true)
     and (not filter ? 'error' or (conveyor.error_type(j) = filter ->> 'error') is true)
     and (not filter ? 'data' or j.data @> (filter -> 'data'))
     and (not filter ? 'text' or concat_ws(
            E'\n', j.name, j.group_name, j.dedup_key, nullif(j.data, 'null'), j.meta, j.result,
            jsonb_path_query_array(j.errors, '$[*].type'), jsonb_path_query_array(j.errors, '$[*].message')
          ) collate "C" ~ (filter ->> 'text'))
$$;

-- Up to `effort` jobs whose payloads contain `part`, or null without the optional index that the manual describes.
create function conveyor.read_index_on_data(part jsonb, effort integer) returns bigint[] language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = on set plan_cache_mode = force_custom_plan set jit = off as $$
begin
  perform from pg_index i
  join pg_attribute a on (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0])
  join pg_opclass c on c.oid = i.indclass[0]
  where i.indrelid = to_regclass(format('%I.jobs', 'conveyor')) and i.indisvalid and i.indpred is null
    and a.attname = 'data' and c.opcname in ('jsonb_path_ops', 'jsonb_ops')
    and c.opcmethod = (select oid from pg_am where amname = 'gin');
  if not found then
    return null;
  end if;
  return array(select id from conveyor.jobs where data @> part limit effort);
end $$;

-- Ids among which every match lies, from the first index that holds fewer than `effort` of them, or else null.
create function conveyor.read_an_index(filter jsonb, effort integer) returns bigint[] language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  queue constant text := filter ->> 'queue_name';
  job_name constant text := filter ->> 'job_name';
  since constant timestamptz := to_timestamp((filter -> 'since')::float8);
  until constant timestamptz := to_timestamp((filter -> 'until')::float8);
  states constant text[] := coalesce(translate(filter ->> 'states', '[]', '{}'),
    '{waiting,delayed,waiting-children,active,completed,failed,cancelled}');
  ids bigint[];
  each_state text;
begin
  if filter ? 'parent_id' then
    ids := array(select id from conveyor.jobs where parent_id = (filter -> 'parent_id')::bigint limit effort);
    if cardinality(ids) < effort then return ids; end if;
  end if;
  if filter ? 'data' then
    ids := conveyor.read_index_on_data(filter -> 'data', effort);
    if cardinality(ids) < effort then return ids; end if;
  end if;
  if filter ? 'group' then
    ids := array(
      select id from unnest(states || '{ordered}') wanted, lateral (
        select id from conveyor.grouped_jobs
        where (queue is null or queue_name = queue) and stage = wanted and group_name = filter ->> 'group' offset 0) each
      limit effort);
    if cardinality(ids) < effort then return ids; end if;
  end if;
  if not filter ?| '{queue_name,job_name,states,since,until}' then
    return null;
  end if;
  ids := '{}';
  foreach each_state in array states loop
    ids := ids || array(
      select id from conveyor.jobs
      -- The subquery hides a delayed job's state, so that jobs_due, which has no names, is not chosen.
      where case each_state when 'waiting' then state = 'waiting' else state <> 'waiting' and state = (select each_state) end
        and (queue is null or queue_name = queue) and (job_name is null or name = job_name)
        and (each_state not in ('completed', 'failed', 'cancelled')
             or (since is null or finished_at >= since) and (until is null or finished_at <= until))
      limit effort - cardinality(ids));
    if cardinality(ids) = effort then return null; end if;
  end loop;
  return ids;
end $$;

-- The range of ids that lies past `after`, as far as `through`, going up for a `step` of 1 and down for -1. If an
-- index can narrow that range, `ids` are the first `most` candidates in it, in order.
create function conveyor.find_candidates(
  filter jsonb, after bigint, through bigint, step integer, effort integer, most integer,
  out lowest bigint, out highest bigint, out ids bigint[]
) language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
  select min(id), max(id) into lowest, highest from conveyor.jobs;
  if lowest is null or step = 1 and after >= highest or step = -1 and after <= lowest then
    lowest := null;
    return;
  elsif step = 1 then
    lowest := greatest(lowest, after + 1);
    highest := least(highest, through);
  else
    lowest := greatest(lowest, through);
    highest := least(highest, after - 1);
  end if;
  ids := conveyor.read_an_index(filter, effort);
  if ids is not null then
    ids := array(select id from unnest(ids) id where id between lowest and highest order by id * step limit most);
  end if;
end $$;

-- The first `wanted` matches from `start` to `finish`, in that order, among the candidates if there are any. After
-- `patience` seconds it opens no more jobs, and `stopped_at` is the first that it has left. It always opens `start`.
create function conveyor.scan_jobs(
  filter jsonb, candidates bigint[], start bigint, finish bigint, wanted integer, patience float8,
  out ids bigint[], out stopped_at bigint
) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  stop_at constant timestamptz := clock_timestamp() + make_interval(secs => patience);
  step constant integer := case when start <= finish then 1 else -1 end;
begin
  -- A job that is left counts towards the limit, which is what ends the scan.
  select coalesce(array_agg(id) filter (where verdict = 'match'), '{}'), step * min(step * id) filter (where verdict = 'left')
  into ids, stopped_at from (
    select * from (
      select id, case when clock_timestamp() > stop_at and id <> start then 'left'
                      when conveyor.job_matches(j, filter) then 'match' end as verdict
      from conveyor.jobs j
      where case when candidates is null then id between least(start, finish) and greatest(start, finish)
                 else id = any (candidates) end
      order by case when step = 1 then id end, case when step = -1 then id end desc offset 0) judged
    where verdict is not null limit wanted) kept;
  -- A clock that is set back could let later jobs be opened. The next call finds those again.
  if stopped_at is not null then
    ids := array(select id from unnest(ids) id where step * id < step * stopped_at);
  end if;
end $$;
