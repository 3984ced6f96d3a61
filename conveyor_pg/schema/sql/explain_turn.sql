-- The last part of an explanation: what a job waits for when nothing blocks it, and `workers` could take it.

create function conveyor.explain_turn(job_id bigint, workers text[], slots bigint)
returns table (obstacle text, sentence text) language plpgsql stable as $$
declare
  most constant integer := 10000;
  job record;
  takers record;
  busy record;
  others record;
  ahead integer;
begin
  select id, queue_name, name, priority, group_name, ordered, expires_at into job from conveyor.jobs where id = job_id;
  select bool_and(is_lifo) and not job.ordered as are_lifo, bool_or(batches is not null) as have_batches, min(size) as size,
         case when count(ends_at) = count(*) and not job.ordered then nullif(min(ends_at), 'infinity') end as gathers_until
  into takers
  from conveyor.served_queues, conveyor.batch_rule(batches, job.name),
       conveyor.gathers_until(job.queue_name, batches, job.name, job.group_name) ends_at
  where queue_name = job.queue_name and worker_id = any (workers);
  if takers.gathers_until is not null then
    return query select 'batch', format(
      'It is waiting for a batch of %s to fill, for at most another %s.%s', takers.size,
      date_trunc('second', takers.gathers_until - statement_timestamp()),
      case when job.expires_at <= takers.gathers_until then ' It will expire before then.' end);
    return;
  end if;

  select coalesce(sum(jobs), 0) as jobs, sum(jobs) filter (where served <> job.queue_name) as elsewhere into busy
  from (select distinct queue_name from conveyor.served_queues where worker_id = any (workers)) queues (served), lateral (
    select count(*) from conveyor.jobs where state = 'active' and queue_name = served and worker_id in (select unnest(workers))
  ) counted (jobs);
  select * into others from conveyor.count_other_groups(job.queue_name, job.group_name, job.priority);
  if job.group_name is null then
    -- By name, and up to a bound, so that a held backlog is neither counted nor walked.
    select count(*) into ahead from (
      select from unnest(conveyor.runnable_heads(job.queue_name, null, '{}')) head, lateral (
        select from conveyor.jobs a
        where a.queue_name = job.queue_name and a.state = 'waiting'
          and (a.name, num_nonnulls(a.group_name), a.priority, a.id) >= (head.name, 0, head.priority, head.id)
          and (a.name, num_nonnulls(a.group_name), a.priority, a.id) < (head.name, 0, job.priority, job.id)
        order by a.name, num_nonnulls(a.group_name), a.priority, a.id limit most) of_name
      limit most) counted;
  else
    ahead := conveyor.count_ahead_in_group(job.queue_name, job.group_name, job.priority, job.id, most);
  end if;
  return query select 'waiting-its-turn', concat(
    'It is waiting its turn: ',
    case when takers.are_lifo then 'newer jobs go first' else concat(ahead, case ahead when most then ' or more' end, ' ahead of it') end,
    case when job.group_name is not null then ' in its group' when others.groups > 0 and not takers.are_lifo then ' with no group' end,
    case when others.groups > 0 then concat(
      ', ', others.groups, case when others.has_more then ' or more' end,
      case when others.groups = 1 and not others.has_more then ' other group' else ' other groups' end, ' taking turns') end,
    format(case when takers.have_batches then ', and %s jobs running in %s slots' else ', and %s of %s slots busy' end, busy.jobs, slots),
    case when busy.elsewhere > 0 then format(' (%s for other queues)', busy.elsewhere) end, '.');
end $$;
