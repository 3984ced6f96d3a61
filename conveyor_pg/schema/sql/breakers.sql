-- Circuit breakers, and pauses that a handler asks for. Both are ordinary pauses under holds of their
-- own, so neither can lift a person's. A breaker is open exactly while its pause exists.
--
-- A call that writes a pause must never claim: two that did would deadlock on the barrier.

create table conveyor.breakers (
  queue_name conveyor.label,
  job_name   conveyor.label,
  failures   conveyor.allowance not null,
  within     conveyor.span not null,
  cooldown   conveyor.span not null,
  ramp       conveyor.span not null,
  trips      integer not null default 0,  -- in a row; each doubles the cooldown
  closed_at  timestamptz,
  retry_at   timestamptz,
  canary_id  bigint,
  primary key (queue_name, job_name)
);
comment on table conveyor.breakers is 'conveyor-pg: private; read the view breaker_status';

-- Append-only for workers, so that failures never wait for each other.
create table conveyor.breaker_failures (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null,
  failed_at  timestamptz not null default clock_timestamp(),
  job_id     bigint not null,
  error      text not null
);
create index breaker_failures_recent on conveyor.breaker_failures (queue_name, job_name, failed_at);
alter table conveyor.breaker_failures replica identity full;
comment on table conveyor.breaker_failures is 'conveyor-pg: private; failures that a breaker counts';

create view conveyor.breaker_status as
  select b.queue_name::text, b.job_name::text, failures::integer, within::interval, cooldown::interval, ramp::interval,
         case when p.hold is null then 'closed' when canary_id is null then 'open' else 'testing' end as state,
         trips, case when p.hold is not null then retry_at end as retry_at, canary_id
  from conveyor.breakers b left join (select * from conveyor.paused_job_names where hold = 'breaker') p
  using (queue_name, job_name);

-- What each breaker of a queue should do next, if anything.
create function conveyor.breaker_steps(queue text) returns table (job_name text, step text, retry_at timestamptz)
language sql stable as $$
  select b.job_name, case
    when b.state = 'closed' then case when b.failures <= (
      select count(*) from conveyor.breaker_failures f
      where (f.queue_name, f.job_name) = (queue, b.job_name) and failed_at > statement_timestamp() - b.within)
      then 'trip' end
    when b.state = 'open' then case when (b.retry_at > statement_timestamp()) is not true then 'test' end
    when canary.state = 'completed' then 'close'
    when exists (select from conveyor.breaker_failures f
                 where (f.queue_name, f.job_name, f.job_id) = (queue, b.job_name, b.canary_id)) then 'trip'
    when canary.state = 'active' then null
    when canary.state = 'waiting' and exists (select from conveyor.canaries where job_id = b.canary_id) then null
    else 'wait' end, b.retry_at
  from conveyor.breaker_status b
  left join lateral (select state from conveyor.jobs where id = b.canary_id) canary on true
  where b.queue_name = queue
$$;

-- However its pause ends, a person's resume included, a breaker starts afresh.
create function conveyor.on_breaker_closed() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  update conveyor.breakers set closed_at = clock_timestamp(), retry_at = null, canary_id = null
  where (queue_name, job_name) = (old.queue_name, old.job_name);
  delete from conveyor.breaker_failures where (queue_name, job_name) = (old.queue_name, old.job_name);
  return null;
end $$;

create trigger breaker_closed after delete on conveyor.paused_job_names
  for each row when (old.hold = 'breaker') execute function conveyor.on_breaker_closed();

-- Called with a worker's outcomes. It also forgets failures that have left the window.
create function conveyor.count_failures(queue text, worker text, outcomes jsonb) returns void language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  with forgotten as (
    delete from conveyor.breaker_failures where ctid = any (array(
      select old.ctid from conveyor.breakers b, lateral (
        select ctid from conveyor.breaker_failures f
        where (f.queue_name, f.job_name) = (queue, b.job_name) and failed_at < statement_timestamp() - b.within
        for update skip locked) old
      where b.queue_name = queue and b.canary_id is null)))
  insert into conveyor.breaker_failures (queue_name, job_name, job_id, error)
  select queue, j.name, o.id, concat(o.error ->> 'type', ': ', o.error ->> 'message')
  from jsonb_to_recordset(outcomes) o (id bigint, claim bigint, error jsonb, is_own_fault boolean),
  lateral (select name from conveyor.jobs  -- recorded by this very call, so counted once
           where id = o.id and (claim = o.claim and worker_id = worker and state <> 'cancelled'
                                and (errors -> -1 ->> 'at')::timestamptz = statement_timestamp()) is true) j
  where o.error is not null and o.is_own_fault is not true
    and j.name in (select job_name from conveyor.breakers where queue_name = queue);
end $$;

create function conveyor.tend_breakers(queue text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s' as $$
declare
  b conveyor.breakers;
  next_step text;
  has_acted boolean := false;
begin
  for b in select * from conveyor.breakers where queue_name = queue order by job_name for update skip locked loop
    select step into next_step from conveyor.breaker_steps(queue) where job_name = b.job_name;
    continue when next_step is null or not conveyor.try_lock_pause(queue, b.job_name, 'breaker')
      or next_step = 'test' and not pg_try_advisory_xact_lock(conveyor.canary_lock_key(queue));
    has_acted := true;
    if next_step = 'trip' then
      -- One that trips again before it has been fully back for a window is still the same outage.
      b.trips := case when b.canary_id is not null or b.closed_at + b.ramp + b.within > clock_timestamp()
                      then b.trips + 1 else 1 end;
      perform conveyor.pause(queue, b.job_name, left(error, 1000), hold => 'breaker', actor => 'breaker')
      from conveyor.breaker_failures where (queue_name, job_name) = (queue, b.job_name)
      order by failed_at desc limit 1;
      b.retry_at := clock_timestamp() + b.cooldown * 2 ^ least(b.trips - 1, 4);
      b.canary_id := null;
    elsif next_step = 'wait' then  -- the canary was snoozed, released or cancelled, and proved nothing
      b.retry_at := clock_timestamp() + b.cooldown;
      b.canary_id := null;
    elsif next_step = 'test' then
      perform conveyor.act_as('breaker', null);
      b.canary_id := (
        select (conveyor.issue_canaries(queue, b.job_name, 1, p))[1] from conveyor.paused_job_names p
        where (queue_name, job_name, hold) = (queue, b.job_name, 'breaker'));
      -- With no job to try, or under someone else's pause, look again in a while.
      b.retry_at := case when b.canary_id is null then clock_timestamp() + least(b.cooldown, '1 second') end;
    else
      perform conveyor.resume(queue, b.job_name, format('the canary, job %s, completed', b.canary_id),
                              'breaker', ramp => nullif(b.ramp, '0'), actor => 'breaker');
      continue;
    end if;
    delete from conveyor.breaker_failures where (queue_name, job_name) = (queue, b.job_name);
    update conveyor.breakers set (trips, retry_at, canary_id) = (b.trips, b.retry_at, b.canary_id)
    where (queue_name, job_name) = (queue, b.job_name);
  end loop;
  return has_acted;
end $$;

-- A null setting is one that was left out. These are the only defaults: every client sends null.
create function conveyor.set_breaker(
  queue_name text, job_name text, failures integer default null, within interval default null,
  cooldown interval default null, ramp interval default null, actor text default null
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  failures := coalesce(failures, 5);
  within := coalesce(within, '1 min');
  cooldown := coalesce(cooldown, '30 s');
  ramp := coalesce(ramp, '1 min');
  insert into conveyor.breakers as b values (queue_name, job_name, failures, within, cooldown, ramp)
  on conflict on constraint breakers_pkey do update
  set (failures, within, cooldown, ramp) = (excluded.failures, excluded.within, excluded.cooldown, excluded.ramp)
  where (b.failures, b.within, b.cooldown, b.ramp)
        <> (excluded.failures, excluded.within, excluded.cooldown, excluded.ramp);
  if found then
    perform conveyor.act_as(actor, null);
    perform conveyor.warn_if_unknown('breaker', queue_name, job_name),
            conveyor.record('breaker', queue_name, job_name, format(
      '%s failures within %s s; cooldown %s s', failures, date_part('epoch', within), date_part('epoch', cooldown)));
    perform conveyor.act_as(null, null);
  end if;
end $$;

-- Nothing else would lift its pause, so this does.
create function conveyor.clear_breaker(queue_name text, job_name text, actor text default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  delete from conveyor.breakers b where (b.queue_name, b.job_name) = (clear_breaker.queue_name, clear_breaker.job_name);
  if not found then
    return false;
  end if;
  delete from conveyor.breaker_failures f
  where (f.queue_name, f.job_name) = (clear_breaker.queue_name, clear_breaker.job_name);
  perform conveyor.act_as(actor, null);
  perform conveyor.record('breaker', queue_name, job_name, 'cleared');
  perform conveyor.resume(queue_name, job_name, 'the breaker was cleared', 'breaker', actor => actor);
  return true;
end $$;

-- For `raise PauseJobName`: the only pause that a worker's role can make, and only for a job that it owns.
create function conveyor.pause_from_handler(worker text, job_id bigint, job_claim bigint, length interval, why text)
returns boolean language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  job record;
begin
  select queue_name, name into job from conveyor.jobs
  where id = job_id and (state = 'active' and claim = job_claim and worker_id = worker) is true;
  if not found or not conveyor.try_lock_pause(job.queue_name, job.name, 'handler') then
    return false;
  end if;
  perform conveyor.pause(job.queue_name, job.name, why, statement_timestamp() + length, 'handler', 'job ' || job_id);
  return true;
end $$;

revoke execute on function conveyor.count_failures, conveyor.tend_breakers, conveyor.set_breaker, conveyor.clear_breaker,
  conveyor.pause_from_handler from public;
