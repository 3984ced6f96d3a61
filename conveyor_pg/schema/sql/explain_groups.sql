-- What a job's group adds to the answer of explain.sql. None of it reads a payload.

create function conveyor.describe_making(paused_by text, hold text, expires_at timestamptz, reason text) returns text
language sql stable
  return concat(' by ', to_json(paused_by), ' under hold ', to_json(hold),
                ' until ' || date_trunc('second', expires_at), ': ' || to_json(reason)::text, '.');

create function conveyor.describe_limit(concurrency integer, rate text) returns text language sql stable
  return concat_ws(', and ', concurrency || ' at once', 'a rate of ' || rate);

-- One row for each thing about its group that keeps a job from running, or may slow it.
create function conveyor.explain_group(job_id bigint) returns table (obstacle text, sentence text)
language plpgsql stable set enable_seqscan = off set jit = off as $$
declare
  job record;
  subject text;
begin
  select id, queue_name, name, group_name, ordered into job from conveyor.jobs where id = job_id;
  subject := 'Its group, ' || to_json(job.group_name)::text || ',';
  return query
    select 'paused', case when failed.id is null then concat(
        subject, ' is paused', ' for ' || to_json(nullif(p.job_name, '__all__'))::text,
        case p.queue_name when '__all__' then ' in every queue' end,
        conveyor.describe_making(p.paused_by, p.hold, p.expires_at, p.reason))
      else concat(
        subject, ' is held by a failure', ': ' || to_json(p.reason)::text,
        case when (select superseded_by is null from conveyor.jobs where id = failed.id)
             then '. Retry job ' || failed.id || ' to keep the order. To go on without it, remove it, or resume'
             else '. That job cannot be retried, as it has been superseded or deleted. To go on, resume' end,
        ' the group under hold ',
        to_json(p.hold), '.') end
    from conveyor.group_pauses_covering(job.queue_name, job.name, job.group_name) p,
         conveyor.failed_job_of(p.hold, p.paused_by) failed (id)
    where not exists (
      select from conveyor.canaries c where c.job_id = job.id
        and ((pause_queue, pause_name, pause_group, pause_hold) = (p.queue_name, p.job_name, p.group_name, p.hold)) is true)
    order by p.paused_at;

  return query
    select 'ordered', format('It is ordered, and waits for job %s %s of its group, which is %s.', id, to_json(name), case
      when state = 'active' then 'running'
      when conveyor.is_expired(state, expires_at) then 'about to be cancelled, as it has expired'
      when state = 'waiting-children' then 'waiting for another job'
      when exists (select from conveyor.awaited_steps(head.id) where kind = 'signal') then 'waiting for a signal'
      when state = 'delayed' and run_at > statement_timestamp()
        then 'not due for another ' || date_trunc('second', run_at - statement_timestamp())
      when conveyor.is_held(queue_name, name) or conveyor.is_group_held(queue_name, name, group_name) then 'held by a pause'
      else 'waiting to start' end)
    from conveyor.ordered_head(job.queue_name, job.group_name) head where job.ordered and head.id <> job.id;

  return query
    select 'limit', format('%s has a limit: %s.%s', subject, conveyor.describe_limit(concurrency, rate), case
      when running >= concurrency then format(' It is full, with %s running.', running)
      when concurrency is not null then format(' It has room, with %s running.', running) end)
    from conveyor.limit_of_group(job.queue_name, job.group_name), conveyor.count_running(job.queue_name, job.group_name)
    where concurrency is not null or rate is not null
    union all
    select 'ramp', format('%s is ramping up%s after a pause, now at %s a second.', subject,
                          ' ' || to_json(nullif(job_name, '__all__'))::text, round(per_second::numeric, 1))
    from unnest(array[job.name, '__all__']) wide_name, lateral (
      select * from conveyor.ramp_status
      where (queue_name, group_name, job_name) = (job.queue_name, job.group_name, wide_name) offset 0) ramp;
end $$;

-- How many groups other than this one may have work at a priority or a better one, among the first
-- thousand tickets. It runs as its owner, since tickets are private.
create function conveyor.count_other_groups(
  queue text, own_group text, worst_priority integer, out groups bigint, out has_more boolean
) language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
  most constant integer := 1000;
begin
  select count(distinct group_name) filter (
           where group_name is distinct from own_group and not conveyor.is_held(queue, name)
             and not conveyor.is_group_held(queue, name, group_name)),
         count(*) = most
  into groups, has_more
  from (select group_name, name from conveyor.tickets where queue_name = queue and priority <= worst_priority
        order by priority, turn limit most) first;
  -- The jobs that have no group take turns as one.
  if own_group is not null and exists (
    select from (select name from conveyor.jobs
                 where queue_name = queue and state = 'waiting' and group_name is null and priority <= worst_priority
                 order by priority, id limit most) first
    where not conveyor.is_held(queue, name)) then
    groups := groups + 1;
  end if;
end $$;

-- How many of its own group's waiting jobs come before a job, up to a bound. It steps over held names.
create function conveyor.count_ahead_in_group(queue text, wanted text, job_priority integer, job_id bigint, most integer)
returns bigint language sql stable set enable_seqscan = off set enable_sort = off set jit = off as $$
  with recursive lanes (name) as (
    select ''::text collate "C"
    union all
    select (select lane from conveyor.grouped_jobs
            where (queue_name, stage, group_name) = (queue, 'waiting', wanted) and lane > lanes.name order by lane limit 1)
    from lanes where name is not null)
  select count(*) from (
    select from lanes, lateral (
      select from conveyor.grouped_jobs
      where (queue_name, stage, group_name, lane) = (queue, 'waiting', wanted, lanes.name)
        and (rank, id) < (job_priority, job_id)
      order by rank, id limit most) of_name
    where lanes.name <> '' and not conveyor.is_held(queue, lanes.name) and not conveyor.is_group_held(queue, lanes.name, wanted)
    limit most) counted
$$;
