-- Circuit breakers. An open one is an ordinary pause under a hold of its own, so it cannot lift a
-- person's. A breaker is open exactly while its pause exists.
--
-- Workers look only at the breakers whose retry_at has come, or that have a check: a note left by
-- whatever may have changed their next step. So the others cost nothing, however many there are.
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
  retry_at   timestamptz,  -- the next try or, while a canary is out, the next look at it
  canary_id  bigint,
  cooldowns  smallint,  -- how many of them the present wait lasts
  primary key (queue_name, job_name)
);
create index breakers_due on conveyor.breakers (queue_name, retry_at) where retry_at is not null;
create index breakers_by_canary on conveyor.breakers (canary_id) where canary_id is not null;
comment on table conveyor.breakers is 'conveyor-pg: private; read the view breaker_status';

-- Append-only for workers, so that failures never wait for each other.
create table conveyor.breaker_failures (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null,
  failed_at  timestamptz not null default clock_timestamp(),
  job_id     bigint not null,
  error      text not null  -- only its type, as it becomes a reason that operators can read
);
create index breaker_failures_recent on conveyor.breaker_failures (queue_name, job_name, failed_at);
alter table conveyor.breaker_failures replica identity full;
comment on table conveyor.breaker_failures is 'conveyor-pg: private; failures that a breaker counts';

-- Append-only too.
create table conveyor.breaker_checks (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null,
  due_at     timestamptz not null default statement_timestamp()
);
alter table conveyor.breaker_checks replica identity full;
create index breaker_checks_due on conveyor.breaker_checks (queue_name, due_at);
comment on table conveyor.breaker_checks is 'conveyor-pg: private; breakers that need a look';

create view conveyor.breaker_status as
  select b.queue_name::text, b.job_name::text, failures::integer, within::interval, cooldown::interval, ramp::interval,
         case when p.hold is null then 'closed' when canary_id is null then 'open' else 'testing' end as state,
         trips, case when p.hold is not null and canary_id is null then retry_at end as retry_at, canary_id
  from conveyor.breakers b left join (select * from conveyor.paused_job_names where hold = 'breaker') p
  using (queue_name, job_name);

create function conveyor.has_failed_enough(queue text, name text, failures integer, within interval) returns boolean
language plpgsql stable as $$
begin
  return exists (
    select from conveyor.breaker_failures
    where (queue_name, job_name) = (queue, name) and failed_at > statement_timestamp() - within offset failures - 1);
end $$;

-- What each breaker of a queue should do next, if anything. It is inlined, so a caller pays only for
-- the names that it asks for.
create function conveyor.breaker_steps(queue text) returns table (job_name text, step text, retry_at timestamptz)
language sql stable as $$
  select b.job_name, case
    when b.state = 'closed' then case when conveyor.has_failed_enough(queue, b.job_name, b.failures, b.within)
      then 'trip' end
    when b.state = 'open' then case when (b.retry_at > statement_timestamp()) is not true then 'test' end
    when canary.state = 'completed' then 'close'
    when b.canary_id = any (array(select job_id from conveyor.breaker_failures f
                                  where (f.queue_name, f.job_name) = (queue, b.job_name))) then 'trip'
    when canary.state = 'active' then null
    when canary.state = 'waiting' and (select true from conveyor.canaries where job_id = b.canary_id) then null
    else 'wait' end, b.retry_at
  from conveyor.breaker_status b
  left join lateral (select state from conveyor.jobs where id = b.canary_id offset 0) canary on true
  where b.queue_name = queue
$$;

-- When a breaker of this queue next needs a look.
create function conveyor.next_breaker_look(queue text) returns timestamptz language plpgsql as $$
begin
  return least(
    (select due_at from conveyor.breaker_checks where queue_name = queue order by due_at limit 1),
    (select retry_at from conveyor.breakers where queue_name = queue and retry_at is not null order by retry_at limit 1));
end $$;

create function conveyor.check_breaker(queue text, name text, due_at timestamptz default statement_timestamp())
returns void language plpgsql as $$
begin
  insert into conveyor.breaker_checks values (queue, name, due_at);
end $$;

-- A person may open a breaker too, by pausing under its hold.
create function conveyor.on_breaker_opened() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  perform conveyor.check_breaker(queue_name, job_name) from conveyor.breakers
  where (queue_name, job_name) = (new.queue_name, new.job_name);
  return null;
end $$;

create trigger breaker_opened after insert on conveyor.paused_job_names
  for each row when (new.hold = 'breaker') execute function conveyor.on_breaker_opened();

-- However its pause ends, a person's resume included, a breaker starts afresh.
create function conveyor.on_breaker_closed() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  update conveyor.breakers set closed_at = clock_timestamp(), retry_at = null, canary_id = null
  where (queue_name, job_name) = (old.queue_name, old.job_name);
  delete from conveyor.breaker_failures where (queue_name, job_name) = (old.queue_name, old.job_name);
  return null;
end $$;

create trigger breaker_closed after delete on conveyor.paused_job_names
  for each row when (old.hold = 'breaker') execute function conveyor.on_breaker_closed();

-- Called with a worker's outcomes. For the names among them, it also forgets failures that have left
-- the window. An error that is the job's own fault says nothing of the name, and is not counted.
create function conveyor.count_failures(queue text, worker text, outcomes jsonb) returns void language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  names text[];
  b conveyor.breakers;
begin
  perform conveyor.check_breaker(queue, job_name) from conveyor.breakers
  where canary_id = any (array(select id from jsonb_to_recordset(outcomes) o (id bigint)));
  with counted as (
    insert into conveyor.breaker_failures (queue_name, job_name, job_id, error)
    select queue, j.name, o.id, concat(o.error ->> 'type')
    from jsonb_to_recordset(outcomes) o (id bigint, claim bigint, error jsonb, is_own_fault boolean),
    lateral (select name from conveyor.jobs  -- recorded by this very call, so counted once
             where id = o.id and (claim = o.claim and worker_id = worker and state <> 'cancelled'
                                  and (errors -> -1 ->> 'at')::timestamptz = statement_timestamp()) is true offset 0) j,
    lateral (select from conveyor.breakers where (queue_name, job_name) = (queue, j.name) offset 0) guarded
    where o.error is not null and o.is_own_fault is not true
    returning job_name)
  select array_agg(distinct job_name) into names from counted;

  for b in select one.* from unnest(names) name, lateral (
    select * from conveyor.breakers where (queue_name, job_name) = (queue, name) and canary_id is null offset 0) one
  loop
    delete from conveyor.breaker_failures where ctid = any (array(
      select ctid from conveyor.breaker_failures
      where (queue_name, job_name) = (queue, b.job_name) and failed_at < statement_timestamp() - b.within
      for update skip locked));
    -- Failures that other workers are committing may complete the count, so there is a check even if
    -- these do not. Such checks fall due together, ten times a second.
    perform conveyor.check_breaker(queue, b.job_name, case
      when conveyor.has_failed_enough(queue, b.job_name, b.failures, b.within) then statement_timestamp()
      else date_bin('100 ms', statement_timestamp(), 'epoch') + '100 ms' end);
  end loop;
end $$;

-- Takes one breaker's next step. The caller has locked its row.
create function conveyor.tend_breaker(b conveyor.breakers) returns void language plpgsql as $$
declare
  queue constant text := b.queue_name;
  next_step constant text := (select step from conveyor.breaker_steps(queue) where job_name = b.job_name);
  its_pause constant conveyor.paused_job_names := (
    select p from conveyor.paused_job_names p where (queue_name, job_name, hold) = (queue, b.job_name, 'breaker'));
  -- Nothing announces that a job has come for it to try, or that its canary was cancelled or rescued.
  -- It looks for those less often as the outage goes on.
  next_look constant timestamptz :=
    clock_timestamp() + least(b.cooldown, greatest('1 s', (clock_timestamp() - its_pause.paused_at) / 10));
begin
  if next_step is null then
    if (b.retry_at <= statement_timestamp()) is not true then
      return;
    end if;
    b.retry_at := case when its_pause.hold is not null then next_look end;
  elsif not conveyor.try_lock_pause(queue, b.job_name, 'breaker')
      or next_step = 'test' and not pg_try_advisory_xact_lock(conveyor.canary_lock_key(queue)) then
    b.retry_at := clock_timestamp() + '100 ms';
  elsif next_step = 'test' then
    perform conveyor.act_as('breaker', null);
    b.canary_id := (conveyor.issue_canaries(queue, b.job_name, 1, its_pause))[1];
    b.retry_at := next_look;
  elsif next_step = 'close' then
    perform conveyor.resume(queue, b.job_name, format('the canary, job %s, completed', b.canary_id),
                            'breaker', ramp => nullif(b.ramp, '0'), actor => 'breaker');
    return;
  else
    b.cooldowns := 1;  -- The step 'wait': the canary was snoozed, cancelled or itself at fault, and proved nothing.
    if next_step = 'trip' then
      -- One that trips again before it has been fully back for a window is still the same outage.
      b.trips := case when b.canary_id is not null or b.closed_at + b.ramp + b.within > clock_timestamp()
                      then b.trips + 1 else 1 end;
      b.cooldowns := 2 ^ least(b.trips - 1, 4);
      -- Release 0.1 stored the message after the type.
      perform conveyor.pause(queue, b.job_name, left(split_part(error, ': ', 1), 1000), hold => 'breaker', actor => 'breaker')
      from (select error from conveyor.breaker_failures where (queue_name, job_name) = (queue, b.job_name)
            order by failed_at desc limit 1) latest;
    end if;
    b.retry_at := clock_timestamp() + b.cooldown * b.cooldowns;
    b.canary_id := null;
    delete from conveyor.breaker_failures where (queue_name, job_name) = (queue, b.job_name);
  end if;
  update conveyor.breakers
  set (trips, retry_at, canary_id, cooldowns) = (b.trips, b.retry_at, b.canary_id, b.cooldowns)
  where (queue_name, job_name) = (queue, b.job_name);
end $$;

-- Looks at a batch of the breakers that need it, and returns whether there were any.
create function conveyor.tend_breakers(queue text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s'
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
  names text[] := array(
    select job_name from conveyor.breakers where queue_name = queue and retry_at <= statement_timestamp()
    order by retry_at limit 100 for update skip locked);
  name text;
  b conveyor.breakers;
  has_looked boolean := false;
begin
  with taken as (
    delete from conveyor.breaker_checks where ctid = any (array(
      select ctid from conveyor.breaker_checks where queue_name = queue and due_at <= statement_timestamp()
      order by due_at limit 100 for update skip locked))
    returning job_name)
  select array(select job_name from taken union select unnest(names)) into names;
  foreach name in array names loop
    select * into b from conveyor.breakers where (queue_name, job_name) = (queue, name) for update skip locked;
    if found then
      perform conveyor.tend_breaker(b);
      has_looked := true;
    else  -- If someone has it locked, its check goes to the back of the line.
      perform conveyor.check_breaker(queue, name) from conveyor.breakers where (queue_name, job_name) = (queue, name);
    end if;
  end loop;
  return has_looked;
end $$;

-- A setting that is left out stays as it is; the arguments' defaults stand for "left out". Null clears
-- the ramp, and gives any other setting its default. These are the only defaults that a breaker has.
create function conveyor.set_breaker(
  queue_name text, job_name text, failures integer default -2147483648, within interval default '-2147483648 s',
  cooldown interval default '-2147483648 s', ramp interval default '-2147483648 s', actor text default null
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  same constant interval := '-2147483648 s';
  fresh constant conveyor.breakers := jsonb_populate_record(null::conveyor.breakers, jsonb_build_object(
    'queue_name', queue_name, 'job_name', job_name, 'trips', 0,
    'failures', 5, 'within', '1 min', 'cooldown', '30 s', 'ramp', '1 min'));
  is_new boolean;
  old conveyor.breakers;
begin
  insert into conveyor.breakers values (fresh.*) on conflict do nothing;
  is_new := found;
  select * into old from conveyor.breakers b
  where (b.queue_name, b.job_name) = (fresh.queue_name, fresh.job_name) for update;
  failures := case failures when -2147483648 then old.failures else coalesce(failures, fresh.failures) end;
  within := case within when same then old.within else coalesce(within, fresh.within) end;
  cooldown := case cooldown when same then old.cooldown else coalesce(cooldown, fresh.cooldown) end;
  ramp := case ramp when same then old.ramp else coalesce(ramp, '0') end;
  if not is_new and (failures, within, cooldown, ramp) = (old.failures, old.within, old.cooldown, old.ramp) then
    return;
  end if;
  update conveyor.breakers b
  set (failures, within, cooldown, ramp) = (set_breaker.failures, set_breaker.within, set_breaker.cooldown, set_breaker.ramp),
      retry_at = case when canary_id is not null then retry_at  -- else an open breaker's wait follows the new cooldown
        else retry_at + (set_breaker.cooldown - old.cooldown) * coalesce(cooldowns, 2 ^ least(trips - 1, 4)) end
  where (b.queue_name, b.job_name) = (old.queue_name, old.job_name);
  perform conveyor.check_breaker(queue_name, job_name), conveyor.act_as(actor, null);
  perform conveyor.warn_if_unknown('breaker', queue_name, job_name),
          conveyor.record('breaker', queue_name, job_name, format(
    '%s failures within %s s; cooldown %s s', failures, date_part('epoch', within), date_part('epoch', cooldown)));
  perform conveyor.act_as(null, null);
end $$;

-- Nothing else would lift its pause, so this does.
create function conveyor.clear_breaker(queue_name text, job_name text, actor text default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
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

revoke execute on function conveyor.count_failures, conveyor.tend_breakers, conveyor.set_breaker, conveyor.clear_breaker
  from public;
