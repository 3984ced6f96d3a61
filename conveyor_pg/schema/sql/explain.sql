-- Why is this job not running? The answer lives here so that a console gets the same one as Python.
-- It reads no payload.

-- Follows a parent's failure down to the job where it began. Only a role that may read errors is told
-- what they say.
create function conveyor.explain_child_failure(parent bigint) returns text language plpgsql stable as $$
declare
  cause record;
  below bigint := conveyor.child_to_blame(parent);
  said text;
begin
  if below is null then
    return 'It failed for a child, which has since been retried or removed.';
  end if;
  while below is not null loop
    select id, name, state, parent_id, failure_cause into cause from conveyor.jobs where id = below;
    below := case when cause.failure_cause = 'child' then conveyor.child_to_blame(cause.id) end;
  end loop;
  if cause.state = 'failed' and has_column_privilege(format('%I.jobs', 'conveyor'), 'errors', 'select') then
    select ': ' || to_json((errors -> -1 ->> 'type') || coalesce(': ' || left(errors -> -1 ->> 'message', 500), ''))::text
    into said from conveyor.jobs where id = cause.id;
  end if;
  return format('It failed because its %s, job %s %s, %s%s.',
                case cause.parent_id when parent then 'child' else 'descendant' end, cause.id, to_json(cause.name),
                case when cause.state = 'failed' then 'failed' when cause.failure_cause = 'expiry' then 'expired'
                     else 'was cancelled' end, said);
end $$;

-- Only a role that may read keys can look up which job it is.
create function conveyor.explain_key_wait(job_id bigint) returns text language plpgsql stable as $$
declare
  ahead bigint;
begin
  if has_table_privilege(format('%I.jobs', 'conveyor'), 'select') then
    select conveyor.job_ahead(j) into ahead from conveyor.jobs j where id = job_id;
  end if;
  return format('It is waiting for %s, which has the same dedup_key, to finish.', coalesce('job ' || ahead, 'another job'));
end $$;

-- One row for each thing that keeps a job from running; a job that is running or finished gets
-- one row with no obstacle.
create function conveyor.explain_job(job_id bigint) returns table (obstacle text, sentence text)
language plpgsql stable set enable_seqscan = off set jit = off as $$
declare
  job record;
  able record;
  is_blocked boolean;
  is_suspended boolean;
begin
  select id, queue_name, name, state, attempt, worker_id, run_at, failure_cause, superseded_by,
         is_key_shared, group_name, expires_at, min_revision into job
  from conveyor.jobs where id = job_id;
  if not found then
    raise no_data_found using message = format(
      'there is no job %s; a finished job may have been pruned', job_id);
  elsif conveyor.is_expired(job.state, job.expires_at) then
    return query select 'expired', format(
      'It expired at %s, so it will not start. A worker of this queue will cancel it.', date_trunc('second', job.expires_at));
    return;
  elsif job.state = 'waiting-children' and job.is_key_shared then
    return query select 'same-key', conveyor.explain_key_wait(job.id);
    return;
  elsif job.state not in ('waiting', 'delayed') then
    return query select case job.state when 'waiting-children' then 'children' end, case
      when job.state = 'waiting-children' then format('It is waiting for %s of its children%s.', (
        select count(*) from conveyor.jobs where parent_id = job.id and finished_at is null), (
        select ', in the step ' || to_json(min(w.name))::text from conveyor.awaited_steps(job.id) w where kind = 'children'))
      when job.state = 'failed' and job.failure_cause = 'child' then conveyor.explain_child_failure(job.id)
      when job.state in ('failed', 'cancelled') and job.superseded_by is not null
        then format('It is %s, and job %s has superseded it with newer data.', job.state, job.superseded_by)
      when job.failure_cause = 'expiry' then format('It is cancelled, as it expired at %s.', date_trunc('second', job.expires_at))
      when job.state <> 'active' then format('It is %s.', job.state)
      when exists (select from conveyor.workers where id = job.worker_id)
        then format('It is running on worker %s.', job.worker_id)
      else format('It was claimed by worker %s, which has gone silent. '
                  'A live worker of this queue will put it back.', job.worker_id) end;
    return query select * from conveyor.explain_waits(job.id);
    return;
  end if;

  return query
    select 'paused', concat(
      'It is held by the pause of ', conveyor.describe_target(p.queue_name, p.job_name),
      ', made', conveyor.describe_making(p.paused_by, p.hold, p.expires_at, p.reason))
    from conveyor.pauses_covering(job.queue_name, job.name) p
    where not exists (select from conveyor.canaries c where c.job_id = job.id
                      and (pause_queue, pause_name, pause_group, pause_hold) = (p.queue_name, p.job_name, '__all__', p.hold))
    order by p.paused_at;
  is_blocked := found;
  if job.group_name is not null then
    for obstacle, sentence in select * from conveyor.explain_group(job.id) loop
      is_blocked := is_blocked or obstacle in ('paused', 'ordered');
      return next;
    end loop;
  end if;

  return query
    select 'breaker', 'Its breaker is ' || case state
      when 'testing' then format('trying job %s as a canary.', canary_id)
      else format('open, and will try a canary in %s.',
                  date_trunc('second', greatest(retry_at - statement_timestamp(), '0'))) end
    from (select state, canary_id, retry_at from conveyor.breaker_status
          where (queue_name, job_name) = (job.queue_name, job.name) and state <> 'closed'
          union all
          select state, canary_id, retry_at from conveyor.group_breaker_status
          where (queue_name, job_name, group_name) = (job.queue_name, job.name, job.group_name)) breakers;
  return query
    select 'limit', format('There is a limit on %s: %s.', conveyor.describe_target(queue_name, job_name),
                           conveyor.describe_limit(concurrency, rate))
    from conveyor.limits_covering(job.queue_name, job.name)
    union all
    select 'ramp', format('After a pause, %s is ramping up, now at %s a second.',
                          conveyor.describe_target(queue_name, job_name), round(per_second::numeric, 1))
    from conveyor.covering_targets(job.queue_name, job.name), lateral (
      select * from conveyor.ramp_status
      where (queue_name, group_name, job_name) = (wide_queue, '__all__', wide_name) offset 0) ramp;

  return query select * from conveyor.explain_waits(job.id);
  is_suspended := found;
  return query
    select null::text, format('It will expire at %s, if it is still waiting then.', date_trunc('second', job.expires_at))
    where is_suspended and job.expires_at <= job.run_at;
  return query
    select 'not-due', concat(
      'It is not due for another ', date_trunc('second', job.run_at - statement_timestamp()),
      ', as attempt ' || nullif(job.attempt, 0) || ' failed', '.',
      case when job.expires_at <= job.run_at then ' It will expire before then.' end)
    where job.state = 'delayed' and job.run_at > statement_timestamp() and not is_suspended;
  is_blocked := is_blocked or is_suspended or found;

  -- A worker of release 0.1 takes no job that has a group, expires or has steps.
  select string_agg(id, ', ') filter (where is_able) as ids, string_agg(id, ', ') filter (where not is_able) as outdated,
         array_agg(id) filter (where is_able and not paused) as unpaused,
         sum(concurrency) filter (where is_able and not paused) as slots into able
  from (select worker_id, job.group_name is null and job.min_revision is null or revision > 1 as is_able
        from conveyor.served_queues
        where queue_name = job.queue_name and (job_names is null or job.name = any (job_names))) takers,
       lateral (select id, paused, concurrency from conveyor.workers where id = worker_id offset 0) w;
  if able.ids is null then
    return query select 'no-worker', case when able.outdated is null
      then format('No live worker of this queue takes %s.', to_json(job.name))
      else format('Every worker that takes %s is of release 0.1, which takes no job that %s. Upgrade %s.',
                  to_json(job.name),
                  case when job.group_name is not null then 'has a group' when job.expires_at is not null then 'expires'
                       else 'has had steps or an expiry' end, able.outdated) end;
  elsif able.slots is null then
    return query select 'workers-paused', format('Every worker that takes it is paused: %s.', able.ids);
  elsif not is_blocked then
    return query select * from conveyor.explain_turn(job.id, able.unpaused, able.slots);
  end if;
end $$;

create function conveyor.explain(job_id bigint) returns text language sql stable as $$
  select (select format('Job %s is %s.', id, conveyor.describe_target(queue_name, name))
          from conveyor.jobs where id = job_id) || string_agg(E'\n' || sentence, '') || coalesce((
    select format(E'\nIt has stored the results of %s of its steps, most recently %s.', finished, to_json(latest))
    from conveyor.count_steps(job_id) where finished > 0), '')
  from conveyor.explain_job(job_id)
$$;
