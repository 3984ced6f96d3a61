-- Which queues, job names and groups exist, found by index probes, and the warning for one that does not.

-- The names that a queue has in one state other than waiting: one probe of jobs_by_state each.
create function conveyor.names_in_state(queue text, wanted text) returns setof text
language sql stable set enable_sort = off set jit = off as $$
  with recursive names (name) as (
    select ''::text collate "C"
    union all
    select (select j.name::text from conveyor.jobs j
            where state = wanted and state <> 'waiting' and queue_name = queue and j.name > names.name
            order by j.name limit 1)
    from names where name is not null)
  select name from names where name <> ''
$$;

-- Every queue that has a job or has lately had a worker.
create function conveyor.known_queues() returns setof text
language sql stable rows 10 set enable_seqscan = off set enable_sort = off set jit = off as $$
  with recursive waiting (queue) as (
    select ''::text collate "C"
    union all
    select (select queue_name::text from conveyor.jobs j where state = 'waiting' and j.queue_name > queue
            order by j.queue_name limit 1)
    from waiting where queue is not null
  ), others (state, queue) as (
    select ''::text collate "C", ''::text collate "C"
    union all
    select following.* from others, lateral (
      -- No name is this high, so the probe lands past the whole queue.
      select j.state::text, j.queue_name::text from conveyor.jobs j
      where j.state <> 'waiting'
        and (j.state, j.queue_name, j.name) > (others.state, others.queue, repeat(E'\xf4\x8f\xbf\xbf', 64))
      order by j.state, j.queue_name, j.name limit 1) following
  ), served (queue) as (
    select ''::text collate "C"
    union all
    select least((select min(queue_name) from conveyor.worker_leases where queue_name > queue),
                 (select min(queue_name) from conveyor.other_queues where queue_name > queue))
    from served where queue is not null)
  select queue from waiting where queue <> ''
  union select queue from others where queue <> ''
  union select queue from served where queue <> ''
$$;

-- The queues that a target means: its own, or with '__all__' every one that is known.
create function conveyor.queues_of(queue text) returns text[] language sql stable
  return case queue when '__all__' then array(select conveyor.known_queues()) else array[queue] end;

create function conveyor.known_names(queue text) returns setof text
language sql stable set enable_sort = off set jit = off as $$
  select name from conveyor.waiting_heads(queue)
  union select conveyor.names_in_state(queue, state)
        from unnest('{delayed,waiting-children,active,completed,failed,cancelled}'::text[]) state
  union select unnest(job_names) from conveyor.served_queues where queue_name = queue
$$;

-- Whether a queue has a job of this name: a few probes, however many names it has.
create function conveyor.has_job_named(queue text, wanted text) returns boolean
language plpgsql stable set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return wanted = (select name from conveyor.jobs where queue_name = queue and state = 'waiting' and name >= wanted
                   order by name limit 1)
      or exists (select from conveyor.jobs where queue_name = queue and name = wanted and state in
                   ('delayed', 'waiting-children', 'active', 'completed', 'failed', 'cancelled'));
end $$;

-- The candidate that shares the most pairs of letters with a misspelt name, if any is close.
create function conveyor.closest_name(given text, candidates text[]) returns text
language sql immutable as $$
  with pairs as (
    select distinct name, substr(' ' || lower(name) || ' ', i, 2) as pair
    from unnest(candidates || given) name, generate_series(1, length(name) + 1) i),
  scores as (
    select name, 2.0 * count(*) filter (where pair in (select pair from pairs where name = given))
                 / (count(*) + (select count(*) from pairs where name = given)) as score
    from pairs where name <> given group by name)
  select name from scores where score >= 0.3 order by score desc, name limit 1
$$;

create function conveyor.warn_if_unknown(what text, queue text, job_name text) returns void
language plpgsql set jit = off as $$
declare
  known text[];
  unknown text;
  subject text;
begin
  if conveyor.has_job_named(queue, job_name) then
    return;
  elsif queue <> '__all__' then
    known := array(select conveyor.known_queues());
    if queue <> all (known) then
      unknown := queue;
      subject := 'queue ' || to_json(queue)::text;
    end if;
  end if;
  if unknown is null and job_name <> '__all__' then
    known := array(select conveyor.known_names(q) from unnest(conveyor.queues_of(queue)) q);
    if job_name <> all (known) then
      unknown := job_name;
      subject := conveyor.describe_target(queue, job_name);
    end if;
  end if;
  if unknown is not null then
    raise warning 'the % stands, but no job or worker is known for %.%', what, subject, coalesce(
      ' Did you mean ' || to_json(conveyor.closest_name(unknown, known || '__all__'::text))::text || '?', '');
  end if;
end $$;

-- The groups that sort next to a name in each stage of jobs_by_group: `most` on each side, the name
-- itself included if it is a group's. Each is one probe.
create function conveyor.groups_near(queue text, given text, most integer) returns setof text
language plpgsql stable as $$
begin
  return query
    with recursive near (of_stage, above, below, steps) as (
      select s, (select group_name from conveyor.grouped_jobs where (queue_name, stage) = (queue, s) and group_name >= given
                 order by group_name limit 1), given collate "C", 1
      from unnest('{waiting,ordered,active,delayed,waiting-children,completed,failed,cancelled}'::text[]) s
      union all
      select of_stage,
             (select group_name from conveyor.grouped_jobs where (queue_name, stage) = (queue, of_stage) and group_name > above
              order by group_name limit 1),
             (select group_name from conveyor.grouped_jobs where (queue_name, stage) = (queue, of_stage) and group_name < below
              order by group_name desc limit 1), steps + 1
      from near where steps < most and coalesce(above, below) is not null)
    select above from near where above is not null union select below from near where below <> given;
end $$;

-- There may be a million groups, so it suggests only those that sort near the name, or near its lower
-- case. A transaction gets at most 20 warnings, as it may be loading a long list.
create function conveyor.warn_if_unknown_group(what text, queue text, job_name text, given text) returns void
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
  queues text[];
begin
  if nullif(current_setting('conveyor_pg.unknown_groups', true), '')::integer >= 20 then
    return;
  end if;
  queues := conveyor.queues_of(queue);
  if given in (select conveyor.groups_near(q, given, 1) from unnest(queues) q) then
    if job_name = '__all__' or conveyor.has_job_named(queue, job_name) then
      return;
    end if;
  elsif queue = '__all__' or queue in (select conveyor.known_queues()) then
    raise warning 'the % stands, but no job is known for group % in %.%', what, to_json(given),
      case queue when '__all__' then 'any queue' else 'queue ' || to_json(queue)::text end,
      coalesce(' Did you mean ' || to_json(conveyor.closest_name(given, array(
        select distinct conveyor.groups_near(q, spelling, 25)
        from unnest(queues) q, (select given union select lower(given)) s (spelling))))::text || '?', '');
  end if;
  perform conveyor.warn_if_unknown(what, queue, job_name), conveyor.count_in_transaction('unknown_groups');
end $$;
