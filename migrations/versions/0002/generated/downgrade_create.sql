-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

create or replace function conveyor.delay_job() returns trigger language plpgsql as $$
begin
  new.state := 'delayed';
  return new;
end $$;

create trigger delay before insert on conveyor.jobs for each row
  when (new.run_at > statement_timestamp() and new.state = 'waiting')
  execute function conveyor.delay_job();

-- Wake-ups. A commit that notifies holds a cluster-wide lock through its WAL flush, so a producer
-- notifies only when a worker is asleep. A sleeper says so by holding its queue's sleep lock. A
-- producer that gets the lock shared keeps it until it commits, so that nobody can fall asleep
-- without seeing its job.
create or replace function conveyor.wake(queue text) returns boolean language plpgsql as $$
begin
  -- PREPARE TRANSACTION refuses a transaction that has notified.
  if current_setting('conveyor_pg.notify', true) = 'off'
     or pg_try_advisory_xact_lock_shared(hashtext('conveyor'), hashtext(queue)) then
    return false;
  end if;
  perform pg_notify('conveyor', 'jobs:' || queue);
  return true;
end $$;

-- The WHEN clause remembers the last queue of this transaction: a bulk insert fires once.
create constraint trigger wake_on_insert after insert on conveyor.jobs
  deferrable initially deferred for each row
  when (case when current_setting('conveyor_pg.woke', true) = 'conveyor' || '/' || new.queue_name
             then false
             else set_config('conveyor_pg.woke', 'conveyor' || '/' || new.queue_name, true) <> ''
        end)
  execute function conveyor.wake_workers();

-- The sleeper's side, for a direct connection only. True: this session holds the sleep lock.
-- False: another does, which serves as well. Null: a producer is committing, so try again.
create or replace function conveyor.take_sleep_lock(queue text) returns boolean language plpgsql as $$
begin
  return case
    when pg_try_advisory_lock(hashtext('conveyor'), hashtext(queue)) then true
    when not pg_try_advisory_xact_lock_shared(hashtext('conveyor'), hashtext(queue)) then false
  end;
end $$;

create or replace function conveyor.hand_over_sleep_lock(queue text) returns void language plpgsql as $$
begin
  perform pg_advisory_unlock(hashtext('conveyor'), hashtext(queue));
  perform pg_notify('conveyor', 'handover:' || queue);
end $$;

-- Names in messages are JSON strings, so that they cannot carry terminal escapes.
create function conveyor.describe_target(queue text, job_name text) returns text language sql stable
  return concat(case job_name when '__all__' then 'every job' else to_json(job_name)::text end, ' in ',
                case queue when '__all__' then 'every queue' else 'queue ' || to_json(queue)::text end);

-- A pause that matches nothing is the worst failure, so refuse what no job can be called.
create or replace function conveyor.check_pause_name(field text, given text) returns void language plpgsql as $$
declare
  trimmed text := btrim(given, E' \t\r\n\xc2\xa0');
begin
  if given <> '__all__' or given is null then
    perform coalesce(given, '')::conveyor.label;
  end if;
exception when check_violation then
  raise check_violation using message = concat(field, ' ', coalesce(to_json(left(given, 60))::text, 'NULL'),
    case when octet_length(given) > 255 then ' is longer than 255 bytes'
         when trimmed <> given and trimmed <> '' then ' has stray spaces: write ' || to_json(trimmed)::text
         when field = 'hold' then ' is not a name: leave it out for the hold "default"'
         else ' matches nothing: write "__all__" to mean all of them' end);
end $$;

create function conveyor.pause_lock_key(queue text, name text, hold text) returns bigint language sql stable
  return hashtextextended(jsonb_build_array('conveyor', queue, name, hold)::text, 0);

-- For a worker, which must not wait behind a console: true if it can now write this pause at once.
create function conveyor.try_lock_pause(queue text, name text, wanted_hold text) returns boolean language sql as $$
  select pg_try_advisory_xact_lock(conveyor.pause_lock_key(queue, name, wanted_hold)) and (
    select count(*) from conveyor.paused_job_names where (queue_name, job_name, hold) = (queue, name, wanted_hold)
  ) = (select count(*) from (
    select from conveyor.paused_job_names where (queue_name, job_name, hold) = (queue, name, wanted_hold)
    for update skip locked) locked)
$$;

create or replace function conveyor.prepare_pause() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  existing conveyor.paused_job_names;
  target text := conveyor.describe_target(new.queue_name, new.job_name);
  is_new_key boolean := (new.queue_name, new.job_name, new.hold)
    is distinct from (old.queue_name, old.job_name, old.hold);
begin
  perform conveyor.check_pause_name('queue_name', new.queue_name),
          conveyor.check_pause_name('job_name', new.job_name),
          conveyor.check_pause_name('hold', new.hold);
  new.paused_by := coalesce(new.paused_by, conveyor.actor());

  if new.expires_at < statement_timestamp() and new.expires_at is distinct from old.expires_at then
    if tg_op = 'INSERT' then
      raise warning 'expires_at is in the past, so this pause of % holds nothing', target;
    end if;
    new.expires_at := statement_timestamp();  -- the history shows when it really ended
  end if;
  if tg_op = 'UPDATE' and not is_new_key then
    return new;
  end if;

  -- One writer for each key, or two first pauses would collide in the primary key.
  perform pg_advisory_xact_lock(conveyor.pause_lock_key(new.queue_name, new.job_name, new.hold));
  delete from conveyor.paused_job_names
  where (queue_name, job_name, hold) = (new.queue_name, new.job_name, new.hold)
    and expires_at <= clock_timestamp();
  perform conveyor.warn_if_unknown('pause', new.queue_name, new.job_name);
  if tg_op = 'UPDATE' then
    return new;
  end if;

  -- Pausing again merges, and never shortens the pause.
  update conveyor.paused_job_names
  set reason = coalesce(new.reason, reason),
      expires_at = case when expires_at is not null and new.expires_at is not null
                        then greatest(expires_at, new.expires_at) end
  where (queue_name, job_name, hold) = (new.queue_name, new.job_name, new.hold)
  returning * into existing;
  if not found then
    return new;
  end if;
  raise notice '% was already paused under hold %: merged, and it lasts until %',
    target, to_json(new.hold), coalesce(existing.expires_at::text, 'it is resumed');
  return null;
end $$;
grant execute on function conveyor.prepare_pause() to public;
comment on function conveyor.prepare_pause() is NULL;

create trigger prepare before insert or update on conveyor.paused_job_names
  for each row execute function conveyor.prepare_pause();
alter table conveyor.paused_job_names enable always trigger prepare;

create or replace function conveyor.pause(
  queue_name text, job_name text default '__all__', reason text default null,
  expires_at timestamptz default null, hold text default 'default', actor text default null
) returns setof conveyor.paused_job_names language plpgsql set lock_timeout = '5s' as $$
begin
  if expires_at <= statement_timestamp() then
    raise check_violation using message = format(
      'the pause would end at %s, which has passed: it is now %s', expires_at, statement_timestamp());
  end if;
  perform conveyor.act_as(actor, null);
  -- ON CONFLICT makes a race at REPEATABLE READ a serialization failure, which clients retry.
  insert into conveyor.paused_job_names (queue_name, job_name, hold, reason, expires_at)
  values (queue_name, job_name, hold, reason, expires_at) on conflict do nothing;
  perform conveyor.act_as(null, null);
  return query select * from conveyor.paused_job_names p
    where (p.queue_name, p.job_name, p.hold) = (pause.queue_name, pause.job_name, pause.hold);
exception when lock_not_available then
  raise lock_not_available using message = format(
    'nothing was paused: an open transaction is changing the pause of %s under hold %s. '
    'End that transaction, or pause under another hold',
    conveyor.describe_target(queue_name, job_name), to_json(hold));
end $$;

-- Returns the pauses that it lifted.
create or replace function conveyor.resume(
  queue_name text, job_name text default '__all__', reason text default null,
  hold text default 'default', force boolean default false, actor text default null,
  ramp interval default null
) returns setof conveyor.paused_job_names language plpgsql set lock_timeout = '5s' as $$
begin
  perform conveyor.check_pause_name('queue_name', queue_name),
          conveyor.check_pause_name('job_name', job_name);
  perform conveyor.act_as(actor, reason);
  return query
    with lifted as (
      delete from conveyor.paused_job_names p
      where (p.queue_name, p.job_name) = (resume.queue_name, resume.job_name)
        and (force or p.hold = resume.hold)
      returning p.*)
    select * from lifted l where l.expires_at is null or l.expires_at > statement_timestamp();
  if found and ramp is not null then
    perform conveyor.start_ramp(queue_name, job_name, ramp);
  end if;
  perform conveyor.act_as(null, null);
exception when lock_not_available then
  raise lock_not_available using message = format(
    'nothing was resumed: an open transaction is changing the pause of %s. End that transaction first',
    conveyor.describe_target(queue_name, job_name));
end $$;

-- An expired row already holds nothing. Removing it records the expiry and wakes the workers.
create or replace function conveyor.remove_expired_pauses() returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform set_config('lock_timeout', '2s', true);  -- lasts through the barrier at commit
  delete from conveyor.paused_job_names where ctid = any (array(
    select ctid from conveyor.paused_job_names where expires_at <= statement_timestamp()
    for update skip locked));
  return found;
end $$;
comment on function conveyor.remove_expired_pauses() is NULL;

create function conveyor.record_pause_end(ended conveyor.paused_job_names) returns void
language plpgsql as $$
begin
  delete from conveyor.canaries
  where (pause_queue, pause_name, pause_hold) = (ended.queue_name, ended.job_name, ended.hold);
  insert into conveyor.pause_history
    (action, happened_at, actor, reason, queue_name, job_name, hold, expires_at)
  select case when expired then 'expired' else 'resumed' end,
         case when expired then ended.expires_at end,
         case when expired then ended.paused_by else conveyor.actor() end,
         coalesce(case when not expired then nullif(current_setting('conveyor_pg.reason', true), '') end,
                  ended.reason),
         ended.queue_name, ended.job_name, ended.hold, ended.expires_at
  from coalesce(ended.expires_at <= clock_timestamp(), false) expired;
end $$;

create or replace function conveyor.record_pause_change() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  is_same_pause boolean;
begin
  if tg_op = 'TRUNCATE' then
    perform conveyor.record_pause_end(p) from conveyor.paused_job_names p;
    return null;
  elsif tg_op = 'UPDATE' and new is not distinct from old then
    return null;
  end if;

  -- An UPDATE that moves a pause, or revives an expired one, ends one pause and starts another.
  is_same_pause := tg_op = 'UPDATE'
    and (new.queue_name, new.job_name, new.hold) = (old.queue_name, old.job_name, old.hold)
    and (old.expires_at is null or old.expires_at > clock_timestamp()
         or new.expires_at is not distinct from old.expires_at);
  if tg_op <> 'INSERT' and not is_same_pause then
    perform conveyor.record_pause_end(old);
  end if;
  if tg_op <> 'DELETE' and not is_same_pause then
    perform conveyor.stop_ramps(new);
  end if;
  if tg_op <> 'DELETE' then
    insert into conveyor.pause_history (action, actor, queue_name, job_name, hold, reason, expires_at)
    values (case when is_same_pause then 'changed' else 'paused' end,
            case tg_op when 'INSERT' then new.paused_by else conveyor.actor() end,
            new.queue_name, new.job_name, new.hold, new.reason, new.expires_at);
  end if;
  return null;
end $$;
grant execute on function conveyor.record_pause_change() to public;
comment on function conveyor.record_pause_change() is NULL;

create trigger record after insert or update or delete on conveyor.paused_job_names
  for each row execute function conveyor.record_pause_change();
alter table conveyor.paused_job_names enable always trigger record;

create trigger record_truncate before truncate on conveyor.paused_job_names
  execute function conveyor.record_pause_change();
alter table conveyor.paused_job_names enable always trigger record_truncate;

-- SET CONSTRAINTS ALL IMMEDIATE would fire a deferred trigger early, and the barrier would then
-- stop every claim until that transaction ended. So the first trigger only arms a second one.
create or replace function conveyor.defer_barrier() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  set constraints conveyor.cross_barrier deferred;
  update conveyor.pause_history set id = -id where id = new.id;
  return null;
end $$;
grant execute on function conveyor.defer_barrier() to public;
comment on function conveyor.defer_barrier() is NULL;

create or replace function conveyor.cross_barrier() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform pg_advisory_xact_lock(hashtextextended('conveyor', 0));
  update conveyor.pause_history
  set id = default,
      happened_at = coalesce(happened_at, clock_timestamp()),
      still_held = exists (select from conveyor.active_pauses p
                           where p.queue_name in (new.queue_name, '__all__')
                             and p.job_name in (new.job_name, '__all__'))
  where id = new.id;
  perform pg_notify('conveyor', 'pauses');
  return null;
end $$;
grant execute on function conveyor.cross_barrier() to public;
comment on function conveyor.cross_barrier() is NULL;

create constraint trigger defer_barrier after insert on conveyor.pause_history
  deferrable initially deferred for each row execute function conveyor.defer_barrier();
alter table conveyor.pause_history enable always trigger defer_barrier;

create constraint trigger cross_barrier after update on conveyor.pause_history
  deferrable initially deferred for each row when (new.id < 0)
  execute function conveyor.cross_barrier();
alter table conveyor.pause_history enable always trigger cross_barrier;

create view conveyor.workers as
  select w.id, w.queue_name, w.job_names, w.host, w.pid, w.concurrency,
         (select count(*) from conveyor.jobs j
          where j.state = 'active' and j.queue_name = w.queue_name and j.worker_id = w.id) as running,
         w.paused_locally or p.worker_id is not null as paused,
         w.paused_locally, p.paused_by, w.started_at, w.seen_at
  from conveyor.worker_leases w left join conveyor.worker_pauses p on p.worker_id = w.id
  where w.seen_at + w.lease > statement_timestamp();

grant execute on function conveyor.set_worker_paused() to public;
comment on function conveyor.set_worker_paused() is NULL;

create trigger set_paused instead of update on conveyor.workers
  for each row execute function conveyor.set_worker_paused();

-- After an outage every lease has lapsed, the living workers' too. So a worker is presumed dead
-- only by an observer that has itself been in touch with the database for half of that lease.
create or replace function conveyor.is_presumed_dead(worker text, observed interval) returns boolean
language sql stable
  return not exists (
    select from conveyor.worker_leases w
    where w.id = worker and (w.seen_at + w.lease > clock_timestamp() or observed < w.lease / 2));

-- Returns whether every outcome was recorded. The arrays are in order of id, so width_bucket() finds
-- a job's place in them by bisection. `results` is null when no job returned anything.
create or replace function conveyor.complete_jobs(worker text, ids bigint[], claims bigint[], results jsonb)
returns boolean language plpgsql as $$
declare
  recorded integer;
begin
  update conveyor.jobs
  set state = 'completed', finished_at = statement_timestamp(),
      result = case when results is not null then nullif(results -> (width_bucket(id, ids) - 1), 'null') end
  where ctid = any (array(
    select ctid from conveyor.jobs
    where id = any (ids)
      and (state = 'active' and claim = claims[width_bucket(id, ids)] and worker_id = worker) is true
    for no key update skip locked));
  get diagnostics recorded = row_count;
  return recorded = cardinality(ids);
end $$;

-- Every other ending: a retry, a final failure, or a job given back with its attempt unspent. If
-- someone has asked to cancel the job, any of those cancels it.
create or replace function conveyor.return_jobs(worker text, outcomes jsonb) returns boolean
language plpgsql as $$
declare
  recorded integer;
begin
  update conveyor.jobs j
  set state = case when j.cancel_requested then 'cancelled' else o.state end,
      attempt = j.attempt - (o.error is null and o.state <> 'cancelled')::integer,
      run_at = case o.state when 'delayed'
        then statement_timestamp() + coalesce(make_interval(secs => o.delay),
                                              conveyor.retry_delay(j.attempt, j.backoff, j.max_backoff))
        else j.run_at end,
      finished_at = case when j.cancel_requested or o.state in ('failed', 'cancelled')
                         then statement_timestamp() end,
      errors = conveyor.with_error(j.errors, o.error)
  from jsonb_to_recordset(outcomes) o (id bigint, claim bigint, state text, delay float8, error jsonb),
  lateral (select ctid from conveyor.jobs
           where id = o.id and (state = 'active' and claim = o.claim and worker_id = worker) is true
           for no key update skip locked) owned
  where j.ctid = owned.ctid;
  get diagnostics recorded = row_count;
  return recorded = jsonb_array_length(outcomes);
end $$;

-- Which outcomes are not on record, as [id, claim, still_owned]. One that is still owned was
-- locked and can be sent again; the rest came too late. An outcome that was recorded by an earlier
-- call, whose reply was lost, is on record.
create or replace function conveyor.unrecorded_outcomes(worker text, ids bigint[], claims bigint[], outcomes jsonb)
returns json language plpgsql as $$
begin
  -- That earlier commit may not have reached a synchronous replica. A row lock is a write, so it
  -- makes this commit wait for the replica before the worker forgets the outcome.
  perform from conveyor.jobs
  where id = any (ids || array(select (jsonb_array_elements(outcomes) -> 'id')::bigint))
  for key share skip locked;
  return (
    select json_agg(json_build_array(o.id, o.claim, coalesce(j.state = 'active', false)))
    from (select id, claim, 'completed' as state from unnest(ids, claims) c (id, claim)
          union all
          select * from jsonb_to_recordset(outcomes) r (id bigint, claim bigint, state text)) o
    left join lateral (select state, cancel_requested from conveyor.jobs
                       where id = o.id and (claim = o.claim and worker_id = worker) is true) j on true
    where (j.state = o.state or j.state = 'waiting' and o.state = 'delayed'
           or j.state = 'cancelled' and j.cancel_requested) is not true);
end $$;

-- Makes due jobs waiting, paused or not. Returns the seconds until it should be called again.
create or replace function conveyor.promote_due_jobs(queue text) returns float8 language plpgsql as $$
declare
  batch constant integer := 2000;
  promoted integer;
  next_due timestamptz := (select run_at from conveyor.jobs
                           where queue_name = queue and state = 'delayed' order by run_at limit 1);
begin
  if next_due <= statement_timestamp() then
    update conveyor.jobs set state = 'waiting' where ctid = any (array(
      select ctid from conveyor.jobs
      where queue_name = queue and state = 'delayed' and run_at <= statement_timestamp()
      order by run_at limit batch for no key update skip locked));
    get diagnostics promoted = row_count;
    if promoted = batch then
      return 0;
    end if;
    next_due := (select run_at from conveyor.jobs
                 where queue_name = queue and state = 'delayed' and run_at > statement_timestamp()
                 order by run_at limit 1);
  end if;
  return date_part('epoch', next_due - clock_timestamp());
end $$;

-- The casts check each value once for its group. OFFSET 0 keeps them from being repeated for each job.
create function conveyor.jobs_in(queue text, groups jsonb) returns table (
  data jsonb, queue_name conveyor.label, name conveyor.label, state conveyor.job_state, priority integer,
  created_at conveyor.moment, run_at conveyor.moment, max_attempts conveyor.allowance,
  max_stalls conveyor.allowance, timeout conveyor.span, backoff conveyor.span, max_backoff conveyor.span,
  parent_id bigint, on_child_failure text, dedup_key text, dedup_until timestamptz, meta conveyor.meta
) language sql stable as $$
  select jsonb_array_elements(data), queue_name, name, state, priority, created_at, run_at, max_attempts,
         max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta
  from (
    select data, coalesce(queue_name, queue)::conveyor.label as queue_name, name::conveyor.label,
           case when on_child_failure is null then 'waiting' else 'waiting-children' end::conveyor.job_state as state,
           coalesce(priority, 0) as priority, statement_timestamp()::conveyor.moment as created_at,
           coalesce(run_at, statement_timestamp() + make_interval(secs => delay),
                    statement_timestamp())::conveyor.moment as run_at,
           coalesce(max_attempts, 10)::conveyor.allowance as max_attempts,
           coalesce(max_stalls, 3)::conveyor.allowance as max_stalls,
           make_interval(secs => timeout)::conveyor.span as timeout,
           make_interval(secs => backoff)::conveyor.span as backoff,
           make_interval(secs => max_backoff)::conveyor.span as max_backoff, parent_id, on_child_failure,
           dedup_key, statement_timestamp() + make_interval(secs => dedup_window) as dedup_until,
           meta::conveyor.meta
    from jsonb_to_recordset(groups) g (
      queue_name text, name text, data jsonb, priority integer, delay float8, run_at timestamptz,
      max_attempts integer, max_stalls integer, timeout float8, backoff float8, max_backoff float8,
      parent_id bigint, on_child_failure text, dedup_key text, dedup_window float8, meta jsonb)
    offset 0) checked
$$;

-- Returns the ids, which rise in the order given.
create or replace function conveyor.insert_jobs(queue text, groups jsonb) returns bigint[] language plpgsql as $$
declare
  ids bigint[];
begin
  with added as (
    insert into conveyor.jobs (data, queue_name, name, state, priority, created_at, run_at, max_attempts,
      max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta)
    select * from conveyor.jobs_in(queue, groups)
    returning id)
  select array_agg(id) into ids from added;
  return ids;
end $$;

-- For a flow, or a batch too large for one jsonb value: `chunks` has an array of groups on each
-- line. In a flow, a group's `parent` is the position of an earlier job.
create or replace function conveyor.insert_chunks(queue text, chunks text, is_flow boolean) returns bigint[]
language plpgsql as $$
declare
  chunk text;
  one jsonb;
  added bigint;
  ids bigint[] := '{}';
begin
  foreach chunk in array string_to_array(chunks collate "C", chr(10)) loop
    if not is_flow then
      ids := ids || conveyor.insert_jobs(queue, chunk::jsonb);
      continue;
    end if;
    for one in select jsonb_array_elements(chunk::jsonb) loop
      one := one || jsonb_build_object('parent_id', ids[(one -> 'parent')::integer]);
      foreach added in array conveyor.insert_jobs(queue, jsonb_build_array(one)) loop
        ids[cardinality(ids) + 1] := added;  -- in place, where || would copy the array each time
      end loop;
    end loop;
  end loop;
  return ids;
end $$;

create function conveyor.job_with_key(queue text, wanted text) returns conveyor.jobs language plpgsql as $$
declare
  job conveyor.jobs;
begin
  select * into job from conveyor.jobs
  where id = (select job_id from conveyor.dedup_keys where (queue_name, key) = (queue, wanted))
    and (finished_at is null or dedup_until > clock_timestamp());
  return job;
end $$;

-- Returns a row for each job given: the new job, or the one that it duplicates. Each group with a
-- key is one job. Locks, in order: keys, sorted; then the row of a job that is being replaced.
create or replace function conveyor.add_deduplicated_jobs(queue text, chunks text)
returns table (job conveyor.jobs, is_duplicate boolean) language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  groups jsonb[] := array(
    select jsonb_array_elements(chunk::jsonb) from string_to_table(chunks collate "C", chr(10)) chunk);
  one jsonb := groups[1];
  added bigint[];
begin
  -- A lone duplicate takes no lock, so it does not queue behind other callers' transactions.
  if cardinality(groups) = 1 and not one ? 'dedup_replace' then
    job := conveyor.job_with_key(queue, one ->> 'dedup_key');
    if job.id is not null then
      return query select job, true;
      return;
    end if;
  end if;
  insert into conveyor.dedup_keys (queue_name, key)
  select distinct queue, g ->> 'dedup_key' from unnest(groups) g where g ? 'dedup_key' order by 2
  on conflict (queue_name, key) do update set job_id = null where false;  -- which still locks the row

  foreach one in array groups loop
    job := conveyor.job_with_key(queue, one ->> 'dedup_key');
    if job.id is not null and one ? 'dedup_replace' then
      update conveyor.jobs
      set (name, data, state, priority, run_at, max_attempts, max_stalls, timeout, backoff, max_backoff, meta) = (
        select n.name, n.data, case when n.run_at > statement_timestamp() then 'delayed' else 'waiting' end,
               n.priority, n.run_at, n.max_attempts, n.max_stalls, n.timeout, n.backoff, n.max_backoff, n.meta
        from conveyor.jobs_in(queue, jsonb_build_array(one)) n)
      where id = job.id and (state in ('waiting', 'delayed') and claim = 0) is true
      returning * into job;
    end if;
    if job.id is not null then
      return query select job, true;
      continue;
    end if;
    added := conveyor.insert_jobs(queue, jsonb_build_array(one));
    update conveyor.dedup_keys set job_id = added[1] where (queue_name, key) = (queue, one ->> 'dedup_key');
    return query select j, false from conveyor.jobs j where id = any (added) order by id;
  end loop;
end $$;
comment on function conveyor.add_deduplicated_jobs(text,text) is NULL;

create or replace function conveyor.recheck_parent(parent bigint) returns void language plpgsql as $$
begin
  insert into conveyor.flow_checks values (parent);
  perform conveyor.wake(queue_name) from conveyor.jobs where id = parent;
end $$;

-- A child outlives retention, and cannot be removed alone, until its parent has completed or gone.
create or replace function conveyor.is_needed_by(parent bigint) returns boolean language sql stable
  return parent is not null
     and exists (select from conveyor.jobs where id = parent and (state <> 'completed') is true);

-- Judges one batch of parents, of any queue, and waits for no row. Returns the seconds until it
-- should be called again, or null if there was nothing to do.
create or replace function conveyor.advance_flows() returns float8 language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  locked bigint[];
begin
  -- The limit comes after the locks, so a parent that a console has locked holds up no other.
  with taken as (
    delete from conveyor.flow_checks where ctid = any (array(
      select ctid from conveyor.flow_checks n
      where exists (select from conveyor.jobs where id = n.parent_id for no key update skip locked)
         or not exists (select from conveyor.jobs where id = n.parent_id offset 0)
      order by parent_id limit 2000 for update skip locked))
    returning parent_id)
  select array_agg(distinct parent_id) into locked from taken;
  if locked is null then
    return case when exists (select from conveyor.flow_checks) then 0.1 end;
  end if;
  perform set_config('conveyor_pg.unwatched', '', true);  -- these parents may be in other queues

  -- A parent that has failed without ever being claimed failed for a child, and revives with it.
  update conveyor.jobs p
  set state = verdict,
      run_at = case verdict when 'waiting' then statement_timestamp() else run_at end,  -- its wait starts now
      finished_at = case verdict when 'failed' then statement_timestamp() end,
      errors = conveyor.with_error(errors, case verdict when 'failed' then culprit end)
  from (
    select id, culprit, case
      when culprit is not null then 'failed'
      when exists (select from conveyor.jobs c where c.parent_id = j.id
                   and c.state in ('waiting', 'delayed', 'active', 'waiting-children')) then 'waiting-children'
      when run_at > statement_timestamp() then 'delayed' else 'waiting' end as verdict
    from conveyor.jobs j left join lateral (
      select jsonb_build_object('type', 'ChildFailed', 'message', concat(
        'its child ', c.id, ' (', c.name, ') ', case c.state when 'failed' then 'failed' else 'was cancelled' end))
      from conveyor.jobs c
      where c.parent_id = j.id and c.state in ('failed', 'cancelled') and j.on_child_failure = 'fail'
      limit 1) first (culprit) on true
    where id = any (locked) and (state = 'waiting-children' or state in ('failed', 'waiting') and claim = 0) is true) judged
  where p.id = judged.id and p.state <> verdict;
  return 0;
end $$;
comment on function conveyor.advance_flows() is NULL;

create or replace function conveyor.on_job_changed() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  is_finished constant boolean := new.state in ('completed', 'failed', 'cancelled');
begin
  -- Finish what a hand-written UPDATE left undone. A BEFORE trigger would slow every claim.
  if new.state = 'waiting' and new.run_at > clock_timestamp() then
    update conveyor.jobs set state = 'delayed' where id = new.id and state = 'waiting' and run_at = new.run_at;
  elsif is_finished <> (new.finished_at is not null) then
    update conveyor.jobs set finished_at = case when is_finished then statement_timestamp() end
    where id = new.id and state = new.state;
  end if;

  if new.state in ('waiting', 'delayed') then
    perform conveyor.wake(new.queue_name);
  end if;
  if new.parent_id is not null and new.state <> old.state
     and (is_finished or old.state in ('completed', 'failed', 'cancelled')) then
    perform conveyor.recheck_parent(new.parent_id), conveyor.wake(new.queue_name);
  end if;

  if current_setting('conveyor_pg.unwatched', true) is distinct from 'on'
     and (new.state, new.progress) is distinct from (old.state, old.progress) then
    perform pg_notify('conveyor_pg_' || md5('conveyor'), json_build_array(
      case new.state when old.state then 'progress' else new.state end, new.id, new.queue_name, new.name,
      new.attempt, case when octet_length(new.progress::text) <= 4000 then new.progress end)::text)
    from conveyor.watchers
    where queue_name = new.queue_name and expires_at > statement_timestamp()
      and (job_ids is null or new.id = any (job_ids))
    limit 1;
  end if;
  return null;
end $$;
grant execute on function conveyor.on_job_changed() to public;
comment on function conveyor.on_job_changed() is NULL;

-- A worker's call looks for watchers once, and sets `unwatched`, so a plain job fires nothing.
create constraint trigger changed after update on conveyor.jobs
  deferrable initially deferred for each row
  when (new.state = any ('{waiting,delayed}') or new.parent_id is not null
        or current_setting('conveyor_pg.unwatched', true) is distinct from 'on')
  execute function conveyor.on_job_changed();

create or replace function conveyor.on_job_deleted() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  delete from conveyor.dedup_keys where ctid = any (array(
    select ctid from conveyor.dedup_keys
    where (queue_name, key) = (old.queue_name, old.dedup_key) and job_id = old.id for update skip locked));
  if old.state <> 'completed' and conveyor.is_needed_by(old.parent_id) then
    perform conveyor.recheck_parent(old.parent_id);
  end if;
  return null;
end $$;
grant execute on function conveyor.on_job_deleted() to public;
comment on function conveyor.on_job_deleted() is NULL;

create trigger deleted after delete on conveyor.jobs for each row
  when (old.dedup_key is not null or old.parent_id is not null and old.state <> 'completed')
  execute function conveyor.on_job_deleted();

-- The jobs and all of their descendants.
create or replace function conveyor.with_descendants(ids bigint[]) returns bigint[] language sql stable as $$
  with recursive tree (id) as (
    select unnest(ids)
    union
    select child.id from tree, lateral (select id from conveyor.jobs where parent_id = tree.id offset 0) child)
  select array_agg(id) from tree
$$;

-- A running job is only asked: it stays active until its handler returns.
create or replace function conveyor.cancel_jobs(ids bigint[]) returns integer
language plpgsql set lock_timeout = '5s' as $$
declare
  changed integer;
  asked integer;
begin
  with cancelled as (
    update conveyor.jobs
    set state = case state when 'active' then 'active' else 'cancelled' end,
        finished_at = case when state <> 'active' then statement_timestamp() end,
        cancel_requested = case when state = 'active' then true end
    where id = any (conveyor.with_descendants(array(
            select id from conveyor.jobs where id = any (ids) and finished_at is null)))
      and (state not in ('completed', 'failed', 'cancelled')) is true
    returning id, state, queue_name)
  select count(*) filter (where id in (select unnest(ids))),
         count(case when state = 'active' then pg_notify('conveyor', 'cancel:' || queue_name)::text end)
  into changed, asked from cancelled;
  return changed;
end $$;

-- Failed or cancelled jobs start again with all of their attempts. For a parent that never ran,
-- so do the descendants that stopped it.
create or replace function conveyor.restart_jobs(ids bigint[]) returns integer
language plpgsql set lock_timeout = '5s' as $$
declare
  changed integer;
begin
  with recursive stopped as (
    select id, claim, state, on_child_failure from conveyor.jobs
    where id = any (ids) and (state in ('failed', 'cancelled')) is true
    union
    select child.* from stopped, lateral (
      select id, claim, state, on_child_failure from conveyor.jobs
      where parent_id = stopped.id and state in ('failed', 'cancelled') offset 0) child
    where stopped.claim = 0 and (stopped.on_child_failure = 'fail' or child.state = 'cancelled')
  ), restarted as (
    update conveyor.jobs
    set state = case when on_child_failure is null then 'waiting' else 'waiting-children' end,
        attempt = 0, stalls = 0, finished_at = null, cancel_requested = null,
        run_at = statement_timestamp()
    where id = any (array(select id from stopped)) and (state in ('failed', 'cancelled')) is true
    returning id, state, parent_id
  ), above (id) as (  -- their parents, and further up for as long as those failed for a child
    select parent_id from restarted
    union
    select (select parent_id from conveyor.jobs where id = above.id and (state = 'failed' and claim = 0) is true)
    from above where id is not null
  ), held_back as (  -- in this commit, so that no caller sees the old failure after its retry
    update conveyor.jobs set state = 'waiting-children', finished_at = null
    where id = any (array(select id from above except select id from restarted))
      and (state in ('waiting', 'delayed', 'failed') and claim = 0) is true
    returning id
  ), noted as (
    insert into conveyor.flow_checks
    select id from restarted where state = 'waiting-children' union all select id from held_back)
  select count(*) into changed from restarted where id in (select unnest(ids));
  return changed;
end $$;

-- Deletes the jobs that are in one of `states`, each with its descendants. A running job stays, and
-- so does a child whose parent needs it. With `if_finished`, so does a flow that still has work.
create or replace function conveyor.remove_jobs(ids bigint[], states text[], if_finished boolean) returns integer
language plpgsql set lock_timeout = '5s' as $$
declare
  removable constant bigint[] := array(
    select id from conveyor.jobs j
    where id = any (ids) and (state = any (states) and not conveyor.is_needed_by(parent_id)) is true
      and (not if_finished or on_child_failure is null or not exists (
        select from conveyor.jobs where id = any (conveyor.with_descendants(array[j.id])) and finished_at is null))
    order by id for update);
  changed integer;
begin
  with removed as (
    delete from conveyor.jobs
    where id = any (conveyor.with_descendants(removable)) and (state <> 'active') is true returning id)
  select count(*) into changed from removed where id in (select unnest(ids));
  return changed;
end $$;

-- Removes those of which nothing has started, themselves or below. One that a parent needs is
-- cancelled instead, so that the parent learns of it.
create or replace function conveyor.purge_jobs(ids bigint[]) returns integer
language plpgsql set lock_timeout = '5s' as $$
declare
  states constant text[] := '{waiting,delayed,waiting-children}';
  unstarted constant bigint[] := array(
    select id from conveyor.jobs j
    where id = any (ids) and (state = any (states) and claim = 0) is true
      and (on_child_failure is null or not exists (
        select from conveyor.jobs where id = any (conveyor.with_descendants(array[j.id])) and claim > 0))
    order by id for update);
begin
  perform conveyor.remove_jobs(unstarted, states, false);
  perform conveyor.cancel_jobs(unstarted);
  return cardinality(unstarted);
end $$;

-- `ticks` is [{key, due_at, next_run_at}]. A tick adds nothing while the last one's job still
-- waits, so a pause or an outage leaves one run waiting. Returns how many schedules moved on.
create or replace function conveyor.fire_schedules(queue text, ticks jsonb) returns integer language plpgsql as $$
declare
  due record;
  added bigint;
  moved integer := 0;
begin
  for due in
    select s.*, tick.next_run_at as following
    from jsonb_to_recordset(ticks) tick (key text, due_at timestamptz, next_run_at timestamptz),
    lateral (select * from conveyor.schedules
             where (queue_name, key) = (queue, tick.key) and (next_run_at = tick.due_at) is true
             for no key update skip locked) s
  loop
    added := null;
    if not exists (select from conveyor.jobs where id = due.last_job_id and (state = 'waiting') is true) then
      added := (conveyor.insert_jobs(
        queue, jsonb_build_array(due.job || jsonb_build_object('run_at', due.next_run_at))))[1];
      due.runs := due.runs + 1;
    end if;
    update conveyor.schedules
    set runs = due.runs, last_job_id = coalesce(added, last_job_id),
        next_run_at = case when (due.runs >= max_runs or due.following > end_at) is not true
                           then due.following end
    where (queue_name, key) = (queue, due.key);
    moved := moved + 1;
  end loop;
  return moved;
end $$;

-- The first waiting job of each name: one probe of jobs_waiting_by_name for each name.
create or replace function conveyor.waiting_heads(queue text) returns setof conveyor.head language sql stable as $$
  with recursive heads as (
    (select priority, id, name::text from conveyor.jobs j
     where queue_name = queue and state = 'waiting' order by j.name, priority, id limit 1)
    union all
    select following.* from heads, lateral (
      select priority, id, name::text from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and j.name > heads.name
      order by j.name, priority, id limit 1) following)
  select * from heads
$$;

-- The anti-join with the pause table. It runs over names, never over a held backlog.
create or replace function conveyor.runnable_heads(queue text, handled text[], gated text[]) returns conveyor.head[]
language plpgsql as $$
begin
  return array(
    select h from conveyor.waiting_heads(queue) h
    where h.name not in (select job_name from conveyor.active_pauses
                         where queue_name in (queue, '__all__'))
      and h.name <> all (gated) and (handled is null or h.name = any (handled))
    order by h.priority, h.id);
end $$;

-- Merges the names lazily: take the best head, put that name's next job in its sorted place, and
-- repeat until enough are locked. It locks only what it returns.
create function conveyor.lock_by_name(queue text, heads conveyor.head[], wanted integer, taken tid[])
returns tid[] language plpgsql as $$
begin
  return array(
    with recursive merged (rest) as (
      select heads
      union all
      select coalesce((
        select rest[2:width_bucket(successor, rest)] || successor || rest[width_bucket(successor, rest) + 1:]
        from (select (priority, id, name)::conveyor.head as successor from conveyor.jobs
              where queue_name = queue and state = 'waiting'
                and (name, priority, id) > ((rest[1]).name, (rest[1]).priority, (rest[1]).id)
              order by name, priority, id limit 1) following
        where (successor).name = (rest[1]).name), rest[2:])
      from merged where cardinality(rest) > 0)
    select locked.ctid from merged, lateral (
      select ctid from conveyor.jobs
      where id = (rest[1]).id and (state = 'waiting' and queue_name = queue and name = (rest[1]).name
                                   and ctid <> all (taken)) is true
      for update skip locked) locked
    limit wanted);
end $$;

-- The first waiting job of a better priority, if there is one.
create function conveyor.first_before(queue text, worse integer) returns table (priority integer)
language sql stable as $$
  select priority from conveyor.jobs where queue_name = queue and state = 'waiting' and priority < worse
  order by priority, id limit 1
$$;

-- (last_priority, last_id) is the worker's cursor, the last key that it claimed. Starting there
-- skips the dead index entries that an old transaction keeps alive, and any held jobs ahead. The
-- cursor is trusted within its own priority only, so it can reorder equals and nothing else. That
-- priority is written as a range, so that no other index fits.
create function conveyor.lock_next_jobs(
  queue text, handled text[], held text[], gated text[], slots integer,
  last_priority integer, last_id bigint
) returns tid[] language plpgsql as $$
declare
  excludes_names constant boolean := handled is not null or held <> '{}' or gated <> '{}';
  heads conveyor.head[];
  taken tid[] := '{}';
begin
  if last_id is not null and not excludes_names then  -- the usual claim, in one statement
    taken := array(
      select ctid from conveyor.jobs
      where queue_name = queue and state = 'waiting'
        and (priority, id) > (last_priority, last_id) and priority <= last_priority
        and (select priority from conveyor.first_before(queue, last_priority)) is null
      order by priority, id limit slots for update skip locked);
    if cardinality(taken) = slots then
      return taken;
    end if;
  end if;
  -- Whatever is still wanted comes from the true head, so a short batch means that nothing else can run.
  if not excludes_names then
    return taken || array(
      select ctid from conveyor.jobs
      where queue_name = queue and state = 'waiting' and (ctid <> all (taken)) is true
      order by priority, id limit slots - cardinality(taken) for update skip locked);
  end if;

  if last_id is null or (select priority from conveyor.first_before(queue, last_priority)) is not null then
    heads := conveyor.runnable_heads(queue, handled, gated);
    if cardinality(heads) = 0 then
      return taken;
    end if;
    last_priority := (heads[1]).priority;
    last_id := (heads[1]).id - 1;
  end if;

  -- A bounded stretch of jobs_waiting, and only if that falls short, the merge by name.
  taken := array(
    select locked.ctid
    from (select ctid, name from conveyor.jobs
          where queue_name = queue and state = 'waiting'
            and (priority, id) > (last_priority, last_id) and priority <= last_priority
          order by priority, id limit slots + least(100 * slots, 5000)) candidate,
    lateral (select ctid from conveyor.jobs
             where ctid = candidate.ctid
               and (state = 'waiting' and queue_name = queue and name = candidate.name) is true
             for update skip locked) locked
    where candidate.name <> all (held) and candidate.name <> all (gated)
      and (handled is null or candidate.name = any (handled))
    limit slots);
  if cardinality(taken) = slots then
    return taken;
  end if;
  return taken || conveyor.lock_by_name(
    queue, coalesce(heads, conveyor.runnable_heads(queue, handled, gated)), slots - cardinality(taken), taken);
end $$;

-- An entry in the history is also a barrier and a wake-up, so each of these applies at once.
create function conveyor.record(action text, queue text, job_name text, detail text) returns void
language sql as $$
  insert into conveyor.pause_history (action, queue_name, job_name, detail, actor)
  values (action, queue, job_name, detail, conveyor.actor())
$$;

create or replace function conveyor.record_limit() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  if tg_when = 'BEFORE' and tg_op <> 'TRUNCATE' then
    perform conveyor.check_one_queue(new.queue_name, new.job_name);
    if new.concurrency is null and new.rate is null then
      raise check_violation using message = 'a limit needs a concurrency, a rate, or both';
    elsif new.rate is not null and conveyor.rate_period(new.rate) is null then
      raise check_violation using message = format(
        'rate %s is not a rate: write it like "100/s", "600/m", "10/5s", "500/h" or "9000/d"',
        to_json(left(new.rate, 60)));
    end if;
    return new;
  elsif tg_op = 'TRUNCATE' then
    perform conveyor.record('limit', queue_name, job_name, 'cleared') from conveyor.limits;
  elsif new is distinct from old then
    if tg_op <> 'INSERT' and (old.queue_name, old.job_name) is distinct from (new.queue_name, new.job_name) then
      perform conveyor.record('limit', old.queue_name, old.job_name, 'cleared');
    end if;
    if tg_op <> 'DELETE' then
      perform conveyor.warn_if_unknown('limit', new.queue_name, new.job_name),
              conveyor.record('limit', new.queue_name, new.job_name,
                              concat_ws(', ', 'concurrency ' || new.concurrency, 'rate ' || new.rate));
    end if;
  end if;
  return null;
end $$;
grant execute on function conveyor.record_limit() to public;
comment on function conveyor.record_limit() is NULL;

-- The rate grows by the same factor every second, from at most one job a second to the standing
-- rate limit, or else to 10,000 a second. Then the ramp is gone.
create view conveyor.ramp_status as
  select queue_name, job_name, duration::interval, started_at, slowest * (fastest / slowest) ^ progress as per_second
  from conveyor.ramps r,
  coalesce(date_part('epoch', clock_timestamp() - started_at) / date_part('epoch', duration), 0) progress,
  lateral (select coalesce(min(per_second), 10000) from conveyor.limits l
           where l.queue_name = r.queue_name and l.job_name in (r.job_name, '__all__')) standing (fastest),
  least(1, fastest / 10) slowest
  where progress < 1;

-- A new pause stops the ramps that it covers. A handler's pause ends by itself, with nobody to ask
-- for a ramp again, so after one of those they start over.
create function conveyor.stop_ramps(pause conveyor.paused_job_names) returns void language sql as $$
  with covered as (
    select ctid from conveyor.ramps
    where pause.queue_name in (queue_name, '__all__') and pause.job_name in (job_name, '__all__')
    for update skip locked
  ), rewound as (
    update conveyor.ramps set started_at = null
    where pause.hold = 'handler' and ctid = any (array(select ctid from covered)))
  delete from conveyor.ramps where pause.hold <> 'handler' and ctid = any (array(select ctid from covered))
$$;

create function conveyor.start_ramp(queue text, name text, length interval) returns void language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  if length <= '0' then
    raise check_violation using message = 'a ramp must last longer than zero';
  end if;
  insert into conveyor.ramps
  select q, name, length
  from unnest(case queue when '__all__' then array(select conveyor.known_queues()) else array[queue] end) q
  on conflict (queue_name, job_name) do update set duration = excluded.duration, started_at = null;
  perform conveyor.record('ramp', queue, name, 'over ' || date_part('epoch', length) || ' s');
end $$;
revoke execute on function conveyor.start_ramp(text,text,interval) from public;

-- Whether no pause but the given one holds a job of this name.
create function conveyor.is_held_only_by(queue text, name text, pause_queue text, pause_name text, pause_hold text)
returns boolean language sql stable
  return not exists (
    select from conveyor.active_pauses p
    where p.queue_name in (queue, '__all__') and p.job_name in (name, '__all__')
      and (p.queue_name, p.job_name, p.hold) <> (pause_queue, pause_name, pause_hold));

-- Gives passes to waiting jobs near the head, and returns their ids. It prefers those that have
-- failed least, so that one bad job does not speak for all.
create function conveyor.issue_canaries(queue text, wanted_name text, count integer, pause conveyor.paused_job_names)
returns bigint[] language plpgsql as $$
declare
  issued bigint[];
begin
  perform pg_advisory_xact_lock(hashtextextended('conveyor' || queue, 3));  -- two callers, two sets of jobs
  with passes as (
    insert into conveyor.canaries
    select near.id, queue, pause.queue_name, pause.job_name, pause.hold
    from conveyor.waiting_heads(queue) head, lateral (
      select id, priority, attempt from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and name = head.name
        and not exists (select from conveyor.canaries where job_id = j.id)
      order by priority, id limit count + 100) near
    where wanted_name in (head.name, '__all__')
      and conveyor.is_held_only_by(queue, head.name, pause.queue_name, pause.job_name, pause.hold)
    order by near.attempt, near.priority, near.id limit count
    on conflict do nothing returning job_id)
  select array_agg(job_id) into issued from passes;
  if issued is not null then
    perform conveyor.record('canary', queue, wanted_name,
      format('past hold %s: jobs %s', to_json(pause.hold), array_to_string(issued, ', ')));
  end if;
  return issued;
end $$;

create or replace function conveyor.canary(
  queue_name text, count integer, job_name text default '__all__', actor text default null
) returns setof bigint language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  holding conveyor.paused_job_names[] := array(
    select p from conveyor.paused_job_names p
    where p.queue_name in (canary.queue_name, '__all__') and p.job_name in (canary.job_name, '__all__')
      and (expires_at is null or expires_at > statement_timestamp())
    for key share);  -- a resume waits for us, and so sees the passes that it must remove
begin
  perform conveyor.check_one_queue(queue_name, job_name);
  if (count between 1 and 1000) is not true then
    raise check_violation using message = 'a canary is 1 to 1,000 jobs';
  elsif cardinality(holding) = 0 then
    raise check_violation using message = format(
      'no pause holds %s, so there is nothing to let through', conveyor.describe_target(queue_name, job_name));
  elsif cardinality(holding) > 1 then
    raise check_violation using message = 'a canary gets past one pause only, and these jobs have several: ' || (
      select string_agg(format('%s under hold %s', conveyor.describe_target(p.queue_name, p.job_name),
                               to_json(p.hold)), '; ') from unnest(holding) p);
  end if;
  perform conveyor.act_as(actor, null);
  return query select unnest(conveyor.issue_canaries(queue_name, job_name, count, holding[1]));
  perform conveyor.act_as(null, null);
end $$;
comment on function conveyor.canary(text,integer,text,text) is NULL;

-- A rate of N a period is a bucket that holds 1 + 4% of N and refills at 96% of the rate. So no
-- window of one period ever sees more than N starts, and a worker that is a little late loses nothing.
create function conveyor.gates(queue text, moment timestamptz) returns conveyor.gate[] language plpgsql as $$
begin
  return array(
    select (job_name, greatest(0, least(floor(available), concurrency - running, 1000000)),
            available, 0.96 * pace)::conveyor.gate
    from (select job_name, max(concurrency) as concurrency, min(per_second) as pace, min(period) as period
          from (select job_name, concurrency, per_second, period from conveyor.limits where queue_name = queue
                union all
                select job_name, null, per_second, 1 from conveyor.ramp_status where queue_name = queue) rules
          group by job_name) rule,
    lateral (select case when concurrency is null then null
                         when job_name = '__all__' then (select count(*) from conveyor.jobs
                                                         where state = 'active' and queue_name = queue)
                         else (select count(*) from conveyor.jobs
                               where state = 'active' and queue_name = queue and name = job_name) end
            ) counted (running),
    lateral (select case when pace is not null then least(1 + 0.04 * pace * period, coalesce((
               select tokens + 0.96 * pace * greatest(0, date_part('epoch', moment - counted_at))
               from conveyor.buckets b where (b.queue_name, b.job_name) = (queue, rule.job_name)), 1)) end
            ) bucket (available));
end $$;

-- Like lock_next_jobs. `taken` is null if another worker is admitting; `wait` is the seconds until
-- a rate that is used up allows more.
create function conveyor.admit_jobs(
  queue text, handled text[], held text[], slots integer, last_priority integer, last_id bigint,
  out taken tid[], out started timestamptz, out wait float8
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  is_open constant boolean := '__all__' <> all (held);
  gates conveyor.gate[];
  candidates tid[] := '{}';
begin
  if not pg_try_advisory_xact_lock(hashtextextended('conveyor' || queue, 2)) then
    return;
  end if;
  started := clock_timestamp();
  with due as (
    select ctid, started_at from conveyor.ramps
    where queue_name = queue
      and coalesce(started_at + duration < started, is_open and job_name <> all (held))
    for update skip locked
  ), begun as (
    update conveyor.ramps set started_at = started
    where ctid = any (array(select ctid from due where started_at is null)))
  delete from conveyor.ramps where ctid = any (array(select ctid from due where started_at is not null));

  gates := conveyor.gates(queue, started);
  slots := least(slots, (select allowance from unnest(gates) where job_name = '__all__'));

  -- Candidates: the best of the free names, by the fast path; of each gated name, what it is
  -- allowed; and canaries. A gated name's backlog is stepped over like a paused one.
  if slots > 0 and is_open then
    candidates := conveyor.lock_next_jobs(
      queue, handled, held, array(select job_name from unnest(gates) where job_name <> '__all__'),
      slots, last_priority, last_id);
    candidates := candidates || array(
      select locked.ctid from unnest(gates) gate, lateral (
        select ctid from (
          select ctid, name from conveyor.jobs
          where queue_name = queue and state = 'waiting' and name >= gate.job_name and name <= gate.job_name
          order by name, priority, id limit least(gate.allowance, slots) for update skip locked) head) locked
      where gate.job_name <> all (held) and (handled is null or gate.job_name = any (handled)));
  end if;
  if slots > 0 and held <> '{}' then
    candidates := candidates || array(
      select locked.ctid from conveyor.canaries pass, lateral (
        select ctid from conveyor.jobs
        where id = pass.job_id
          and (state = 'waiting' and (handled is null or name = any (handled))
               and conveyor.is_held_only_by(queue, name, pause_queue, pause_name, pause_hold)) is true
        for update skip locked) locked
      where pass.queue_name = queue);
  end if;

  with ranked as (
    select ctid, id, priority, name, row_number() over (partition by name order by priority, id) as place
    from conveyor.jobs where ctid = any (candidates)
  ), admitted as (
    select ctid, id, name from ranked left join unnest(gates) gate on gate.job_name = ranked.name
    where place <= coalesce(gate.allowance, slots) order by priority, id limit slots
  ), passes_used as (
    delete from conveyor.canaries where ctid = any (array(
      select ctid from conveyor.canaries where job_id = any (array(select id from admitted)) for update skip locked))
  ), charged as (
    select job_name, refill, tokens, (select count(*) from admitted where job_name in (name, '__all__')) as spent
    from unnest(gates) where tokens is not null
  ), saved as (
    insert into conveyor.buckets select queue, job_name, tokens - spent, started from charged where spent > 0
    on conflict (queue_name, job_name) do update set tokens = excluded.tokens, counted_at = started)
  -- At least 10 ms, for a batch; at most a second, as a ramp's rate may have risen by then.
  select array(select ctid from admitted),
         (select min(least(1, greatest(0.01, (1 - tokens + spent) / refill))) from charged where tokens - spent < 1)
  into taken, wait;
end $$;
revoke execute on function conveyor.admit_jobs(text,text[],text[],integer,integer,bigint) from public;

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
create or replace function conveyor.on_breaker_closed() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  update conveyor.breakers set closed_at = clock_timestamp(), retry_at = null, canary_id = null
  where (queue_name, job_name) = (old.queue_name, old.job_name);
  delete from conveyor.breaker_failures where (queue_name, job_name) = (old.queue_name, old.job_name);
  return null;
end $$;
grant execute on function conveyor.on_breaker_closed() to public;
comment on function conveyor.on_breaker_closed() is NULL;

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
  from jsonb_to_recordset(outcomes) o (id bigint, claim bigint, error jsonb),
  lateral (select name from conveyor.jobs  -- recorded by this very call, so counted once
           where id = o.id and (claim = o.claim and worker_id = worker and state <> 'cancelled'
                                and (errors -> -1 ->> 'at')::timestamptz = statement_timestamp()) is true) j
  where o.error is not null and j.name in (select job_name from conveyor.breakers where queue_name = queue);
end $$;
revoke execute on function conveyor.count_failures(text,text,jsonb) from public;

create or replace function conveyor.tend_breakers(queue text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s' as $$
declare
  b conveyor.breakers;
  next_step text;
  has_acted boolean := false;
begin
  for b in select * from conveyor.breakers where queue_name = queue order by job_name for update skip locked loop
    select step into next_step from conveyor.breaker_steps(queue) where job_name = b.job_name;
    continue when next_step is null or not conveyor.try_lock_pause(queue, b.job_name, 'breaker')
      or next_step = 'test' and not pg_try_advisory_xact_lock(hashtextextended('conveyor' || queue, 3));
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
comment on function conveyor.tend_breakers(text) is NULL;

create function conveyor.set_breaker(
  queue_name text, job_name text, failures integer default 5, within interval default '1 min',
  cooldown interval default '30 s', ramp interval default '1 min', actor text default null
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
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
revoke execute on function conveyor.set_breaker(text,text,integer,interval,interval,interval,text) from public;

-- Nothing else would lift its pause, so this does.
create or replace function conveyor.clear_breaker(queue_name text, job_name text, actor text default null) returns boolean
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
comment on function conveyor.clear_breaker(text,text,text) is NULL;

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
revoke execute on function conveyor.pause_from_handler(text,bigint,bigint,interval,text) from public;

-- `claimed` is a JSON array, or null for "cannot tell now, ask again soon".
create function conveyor.claim_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  out claimed text, out throttled_for float8, out may_leave_room boolean
) language plpgsql as $$
declare
  handled text[];
  held text[];
  worker_is_paused boolean;
  is_gated boolean;
  taken tid[];
  started timestamptz;
begin
  -- An open TRUNCATE owns the table and will want the barrier, so the table comes first.
  begin
    lock table conveyor.paused_job_names in access share mode nowait;
  exception when lock_not_available then
    return;
  end;
  if not pg_try_advisory_xact_lock_shared(hashtextextended('conveyor', 0)) then
    return;
  end if;

  -- This statement's snapshot is newer than the barrier, so it sees every committed pause.
  select job_names, exists (select from conveyor.worker_pauses where worker_id = worker),
         array(select job_name from conveyor.active_pauses where queue_name in (queue, '__all__')),
         exists (select from conveyor.limits where queue_name = queue)
           or exists (select from conveyor.ramps where queue_name = queue)
  into handled, worker_is_paused, held, is_gated
  from conveyor.worker_leases where id = worker and seen_at + lease > statement_timestamp();
  if not found then  -- a job claimed with no lease would be rescued while it ran
    return;
  elsif held <> '{}' and not is_gated then
    is_gated := exists (select from conveyor.canaries where queue_name = queue);
  end if;

  if worker_is_paused then
    taken := '{}';
  elsif is_gated then
    select * into taken, started, throttled_for
    from conveyor.admit_jobs(queue, handled, held, slots, last_priority, last_id);
  elsif '__all__' = any (held) then
    taken := '{}';
  else
    taken := conveyor.lock_next_jobs(queue, handled, held, '{}', slots, last_priority, last_id);
    started := clock_timestamp();
  end if;
  may_leave_room := is_gated and (worker_is_paused or handled is not null or cardinality(taken) = slots);
  if taken is null or cardinality(taken) = 0 then
    claimed := case when taken is not null then '[]' end;
    return;
  end if;

  -- A reply is one value, so it carries small payloads only. Each travels as a string, which
  -- lets one that Python cannot decode fail alone. concat() is faster than json_build_array().
  with activated as (
    update conveyor.jobs
    set state = 'active', worker_id = worker, claim = claim + 1, started_at = started,
        attempt = least(attempt, 1000000000) + 1
    where ctid = any (taken)
    returning concat_ws(',', priority, id, claim, to_json(name::text), attempt, max_attempts,
      stalls, max_stalls, date_part('epoch', created_at), date_part('epoch', run_at),
      date_part('epoch', started), coalesce(date_part('epoch', timeout), 0), coalesce(parent_id, 0),
      case when errors is null and progress is null and on_child_failure is null
            and pg_column_compression(data) is null and pg_column_size(data) <= 8192
           then to_json(data::text) else 'null' end,
      '{"meta":' || meta::text || '}') as fields)
  select '[[' || string_agg(fields, '],[') || ']]' into claimed from activated;
end $$;

-- Makes waiting whatever has become ready. Says when to look again, and whether the worker has a
-- chore to do in a call of its own.
create function conveyor.look_ahead(queue text, out next_due float8, out chores_due boolean)
language plpgsql as $$
declare
  next_tick timestamptz;
  has_flow_checks boolean;
  has_breakers boolean;
begin
  select (select min(next_run_at) from conveyor.schedules where queue_name = queue) <= statement_timestamp(),
         (select min(next_run_at) from conveyor.schedules
          where queue_name = queue and next_run_at > statement_timestamp()),
         (select min(parent_id) from conveyor.flow_checks) is not null,
         exists (select from conveyor.breakers where queue_name = queue)
  into chores_due, next_tick, has_flow_checks, has_breakers;
  if has_breakers then
    select chores_due or count(step) > 0, least(next_tick, min(retry_at) filter (where step is null))
    into chores_due, next_tick from conveyor.breaker_steps(queue);
  end if;
  next_due := least(case when has_flow_checks then conveyor.advance_flows() end,
                    conveyor.promote_due_jobs(queue), date_part('epoch', next_tick - clock_timestamp()), 86400);
end $$;

create function conveyor.settle_and_claim(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb
) returns text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set enable_memoize = off set plan_cache_mode = force_generic_plan set lock_timeout = '2s' set extra_float_digits = 1 as $$
declare
  all_recorded boolean := true;
  unrecorded json;
  next_due float8;
  chores_due boolean;
  claim record;
  claimed text := '[]';
  throttled_for float8;
  may_leave_room boolean := true;
begin
  perform set_config('conveyor_pg.unwatched', 'on', true) where not exists (
    select from conveyor.watchers where queue_name = queue and expires_at > statement_timestamp());
  if completed_ids is not null then
    all_recorded := conveyor.complete_jobs(worker, completed_ids, completed_claims, results);
  end if;
  if returned is not null then
    all_recorded := conveyor.return_jobs(worker, returned) and all_recorded;
    perform conveyor.count_failures(queue, worker, returned)
    where exists (select from conveyor.breakers where queue_name = queue);
  end if;
  if not all_recorded then
    unrecorded := conveyor.unrecorded_outcomes(worker, completed_ids, completed_claims, returned);
  end if;
  -- A worker drops its cursor when something is due, and every 100 ms.
  if last_id is null or returned is not null then
    select * into next_due, chores_due from conveyor.look_ahead(queue);
  end if;
  if slots > 0 then
    claim := conveyor.claim_jobs(worker, queue, slots, last_priority, last_id);
    claimed := claim.claimed;
    throttled_for := claim.throttled_for;
    may_leave_room := claim.may_leave_room;
  end if;
  -- Jobs that have ended make room under a limit. A worker that may not use it all tells the sleepers.
  if may_leave_room and (completed_ids is not null or returned is not null) then
    perform conveyor.wake(queue) from conveyor.limits where queue_name = queue and concurrency is not null limit 1;
  end if;
  return concat('[', coalesce(claimed, 'null'), ',', coalesce(unrecorded, '[]'), ',',
                coalesce(next_due::text, 'null'), ',', coalesce(chores_due, false)::text, ',',
                coalesce(throttled_for::text, 'null'), ']');
end $$;

-- A procedure, because it commits before it replies: a worker that freezes with the reply unread
-- holds no lock. It can also leave a stricter default isolation, whose one snapshot would be older
-- than the barrier.
create procedure conveyor.fetch_next_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb,
  inout reply text default null
) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  reply := conveyor.settle_and_claim(worker, queue, slots, last_priority, last_id,
                                     completed_ids, completed_claims, results, returned);
  commit;
end $$;

-- Every queue that has a job or has lately had a worker.
create or replace function conveyor.known_queues() returns setof text
language sql stable rows 10 set enable_sort = off set jit = off as $$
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
      order by j.state, j.queue_name, j.name limit 1) following)
  select queue from waiting where queue <> ''
  union select queue from others where queue <> ''
  union select queue_name from conveyor.worker_leases
$$;

create or replace function conveyor.known_names(queue text) returns setof text
language sql stable set enable_sort = off set jit = off as $$
  select name from conveyor.waiting_heads(queue)
  union select conveyor.names_in_state(queue, state)
        from unnest('{delayed,waiting-children,active,completed,failed,cancelled}'::text[]) state
  union select unnest(job_names) from conveyor.worker_leases where queue_name = queue
$$;

create or replace function conveyor.warn_if_unknown(what text, queue text, job_name text) returns void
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
    known := array(select conveyor.known_names(q) from unnest(
      case queue when '__all__' then array(select conveyor.known_queues()) else array[queue] end) q);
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

-- From the indexes, whatever the planner believes: most of the table is finished jobs. A job that is
-- due counts as waiting even if no worker is there to promote it.
create function conveyor.count_backlog(queue text) returns table (name text, state text, jobs bigint)
language plpgsql stable rows 10 set enable_seqscan = off set jit = off as $$
begin
  return query
    select j.name::text, 'waiting', count(*) from conveyor.jobs j
    where j.state = 'waiting' and queue_name = queue group by j.name
    union all
    select j.name::text, j.state::text, count(*) from conveyor.jobs j
    where j.state in ('delayed', 'active', 'failed') and queue_name = queue group by j.state, j.name
    union all
    select due.name::text, moved.state, moved.sign * due.jobs
    from (select j.name, count(*) as jobs from conveyor.jobs j
          where j.state = 'delayed' and queue_name = queue and run_at <= statement_timestamp() group by 1) due,
         (values ('waiting', 1), ('delayed', -1)) moved (state, sign);
end $$;

-- When the job of this name that has waited longest became due. It reads each waiting one.
create function conveyor.waiting_since(queue text, wanted text) returns timestamptz
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return least(
    (select min(greatest(created_at, run_at)) from conveyor.jobs
     where queue_name = queue and name = wanted and state = 'waiting'),
    (select min(greatest(created_at, run_at)) from conveyor.jobs
     where queue_name = queue and name = wanted and state = 'delayed' and run_at <= statement_timestamp()));
end $$;

-- Waiting, delayed, active and failed jobs by name. An autoscaler should read `runnable`, not `held`.
create view conveyor.backlog as
  with judged as (
    select queue_name collate "C", name collate "C", state, jobs,
           exists (select from conveyor.active_pauses p
                   where p.queue_name in (q.queue_name, '__all__') and p.job_name in (c.name, '__all__')) as paused
    from conveyor.known_queues() q (queue_name), conveyor.count_backlog(q.queue_name) c),
  summed as (
    select queue_name, name, paused,
           coalesce(sum(jobs) filter (where state = 'waiting' and not paused), 0)::bigint as runnable,
           coalesce(sum(jobs) filter (where state = 'waiting' and paused), 0)::bigint as held,
           coalesce(sum(jobs) filter (where state = 'delayed'), 0)::bigint as delayed,
           coalesce(sum(jobs) filter (where state = 'active'), 0)::bigint as running,
           coalesce(sum(jobs) filter (where state = 'failed'), 0)::bigint as failed
    from judged group by queue_name, name, paused)
  select *, case when runnable > 0 then greatest(statement_timestamp() - conveyor.waiting_since(queue_name, name), '0')
            end as oldest_runnable_age
  from summed;

create view conveyor.pause_status as
  with paused_queues as materialized (
    select queue_name from conveyor.known_queues() q (queue_name)
    where exists (select from conveyor.active_pauses p where p.queue_name in (q.queue_name, '__all__'))),
  totals as materialized (
    select coalesce(queue_name, '__all__') as queue_name, coalesce(name, '__all__') as job_name,
           (sum(jobs) filter (where state = 'waiting'))::bigint as held,
           (sum(jobs) filter (where state = 'active'))::bigint as running
    from paused_queues, conveyor.count_backlog(queue_name) group by cube (queue_name, name))
  select queue_name, job_name, p.hold, p.reason, p.paused_by, p.paused_at, p.expires_at,
         date_trunc('second', statement_timestamp() - p.paused_at) as age,
         coalesce(t.held, 0) as held, coalesce(t.running, 0) as running
  from conveyor.active_pauses p left join totals t using (queue_name, job_name);

-- The past, from the jobs that are still stored. Time after `since` is cut into steps.
-- A row counts the jobs that began to wait in one step, stopped waiting in another, and finished in a
-- third. Only a job's latest wait is known.
create or replace function conveyor.count_activity(queue text, job_name text, since timestamptz, step interval)
returns table (came timestamptz, went timestamptz, finished timestamptz, outcome text, jobs bigint)
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
  queues constant text[] := case queue when '__all__' then array(select conveyor.known_queues()) else array[queue] end;
begin
  return query
    select date_bin(step, greatest(created_at, run_at, since), since), null::timestamptz, null::timestamptz,
           null::text, count(*)
    from conveyor.jobs
    where queue_name = any (queues) and (job_name = '__all__' or name = job_name)
      and (state = 'waiting' or state = 'delayed' and run_at <= statement_timestamp())
    group by 1
    union all
    select date_bin(step, greatest(created_at, run_at, since), since),
           date_bin(step, greatest(started_at, since), since), null, null, count(*)
    from conveyor.jobs
    where state = 'active' and queue_name = any (queues) and (job_name = '__all__' or name = job_name)
    group by 1, 2
    union all
    select counted.*
    from unnest(queues) q, unnest('{completed,failed,cancelled}'::text[]) ending,
         conveyor.names_in_state(q, ending) known (name), lateral (
      select date_bin(step, greatest(created_at, run_at, since), since),
             date_bin(step, greatest(case when started_at >= run_at then started_at else finished_at end, since), since),
             date_bin(step, finished_at, since), ending, count(*)
      from conveyor.jobs j
      where state = ending and state <> 'waiting' and queue_name = q and j.name = known.name and finished_at >= since
      group by 1, 2, 3) counted
    where job_name in (known.name, '__all__');
end $$;

-- Active jobs, less those of a worker that is presumed dead. Needs jobs_by_state.
create or replace function conveyor.running_jobs(queue text, job_name text, observed interval)
returns table (id bigint, queue_name text, name text, worker_id text, started_at timestamptz)
language sql stable as $$
  select id, queue_name, name, worker_id, started_at from conveyor.jobs
  where state = 'active' and (queue = '__all__' or queue_name = queue)
    and (job_name = '__all__' or name = job_name) and not conveyor.is_presumed_dead(worker_id, observed)
  order by started_at, id
$$;

create or replace procedure conveyor.wait_until_idle(
  queue_name text, job_name text default '__all__', timeout interval default null
) language plpgsql as $$
declare
  running text;
begin
  perform conveyor.check_pause_name('queue_name', queue_name),
          conveyor.check_pause_name('job_name', job_name);
  loop
    commit;  -- a new snapshot for each look. It also refuses to wait behind an uncommitted pause.
    select string_agg(format('job %s %s on worker %s', r.id, to_json(r.name), r.worker_id), ', ')
    into running
    from conveyor.running_jobs(queue_name, job_name, clock_timestamp() - statement_timestamp()) r;
    exit when running is null;
    if clock_timestamp() - statement_timestamp() >= timeout then
      raise 'still running after %: %', timeout, left(running, 2000);
    end if;
    perform pg_sleep(0.05);
  end loop;
end $$;

-- One row for each thing that keeps a job from running; a job that is running or finished gets
-- one row with no obstacle.
create or replace function conveyor.explain_job(job_id bigint) returns table (obstacle text, sentence text)
language plpgsql stable as $$
declare
  most constant integer := 10000;
  job record;
  able record;
  ahead integer;
  is_blocked boolean;
begin
  select id, queue_name, name, state, priority, attempt, worker_id, run_at into job
  from conveyor.jobs where id = job_id;
  if not found then
    raise no_data_found using message = format(
      'there is no job %s; a finished job may have been pruned', job_id);
  elsif job.state not in ('waiting', 'delayed') then
    return query select case job.state when 'waiting-children' then 'children' end, case
      when job.state = 'waiting-children' then format('It is waiting for %s of its children.', (
        select count(*) from conveyor.jobs where parent_id = job.id and finished_at is null))
      when job.state <> 'active' then format('It is %s.', job.state)
      when exists (select from conveyor.workers where id = job.worker_id)
        then format('It is running on worker %s.', job.worker_id)
      else format('It was claimed by worker %s, which has gone silent. '
                  'A live worker of this queue will put it back.', job.worker_id) end;
    return;
  end if;

  return query
    select 'paused', concat(
      'It is held by the pause of ', conveyor.describe_target(p.queue_name, p.job_name),
      ', made by ', to_json(p.paused_by), ' under hold ', to_json(p.hold),
      ' until ' || date_trunc('second', p.expires_at), ': ' || to_json(p.reason)::text, '.')
    from conveyor.active_pauses p
    where p.queue_name in (job.queue_name, '__all__') and p.job_name in (job.name, '__all__')
      and not exists (select from conveyor.canaries c where c.job_id = job.id
                      and (pause_queue, pause_name, pause_hold) = (p.queue_name, p.job_name, p.hold))
    order by p.paused_at;
  is_blocked := found;

  return query
    select 'breaker', 'Its breaker is ' || case state
      when 'testing' then format('trying job %s as a canary.', canary_id)
      else format('open, and will try a canary in %s.',
                  date_trunc('second', greatest(retry_at - statement_timestamp(), '0'))) end
    from conveyor.breaker_status where (queue_name, job_name) = (job.queue_name, job.name) and state <> 'closed';
  return query
    select 'limit', format('There is a limit on %s: %s.', conveyor.describe_target(queue_name, job_name),
                           concat_ws(', and ', concurrency || ' at once', 'a rate of ' || rate))
    from conveyor.limits where queue_name = job.queue_name and job_name in (job.name, '__all__')
    union all
    select 'ramp', format('After a pause, %s is ramping up, now at %s a second.',
                          conveyor.describe_target(queue_name, job_name), round(per_second::numeric, 1))
    from conveyor.ramp_status where queue_name = job.queue_name and job_name in (job.name, '__all__');

  return query
    select 'not-due', concat(
      'It is not due for another ', date_trunc('second', job.run_at - statement_timestamp()),
      ', as attempt ' || nullif(job.attempt, 0) || ' failed', '.')
    where job.state = 'delayed' and job.run_at > statement_timestamp();
  is_blocked := is_blocked or found;

  select string_agg(id, ', ') as ids, sum(running) filter (where not paused) as busy,
         sum(concurrency) filter (where not paused) as slots into able
  from conveyor.workers
  where queue_name = job.queue_name and (job_names is null or job.name = any (job_names));
  if able.ids is null then
    return query select 'no-worker', format('No live worker of this queue takes %s.', to_json(job.name));
  elsif able.slots is null then
    return query select 'workers-paused', format('Every worker that takes it is paused: %s.', able.ids);
  elsif not is_blocked then
    -- By name, and up to a bound, so that a held backlog is neither counted nor walked.
    select count(*) into ahead from (
      select from unnest(conveyor.runnable_heads(job.queue_name, null, '{}')) head, lateral (
        select from conveyor.jobs a
        where a.queue_name = job.queue_name and a.state = 'waiting'
          and (a.name, a.priority, a.id) >= (head.name, head.priority, head.id)
          and (a.name, a.priority, a.id) < (head.name, job.priority, job.id)
        order by a.name, a.priority, a.id limit most) of_name
      limit most) counted;
    return query select 'waiting-its-turn', format(
      'It is waiting its turn: %s%s ahead of it, and %s of %s slots busy.',
      ahead, case ahead when most then ' or more' end, able.busy, able.slots);
  end if;
end $$;

create or replace function conveyor.explain(job_id bigint) returns text language sql stable as $$
  select (select format('Job %s is %s.', id, conveyor.describe_target(queue_name, name))
          from conveyor.jobs where id = job_id) || string_agg(E'\n' || sentence, '')
  from conveyor.explain_job(job_id)
$$;

-- Gives a role the least that its part needs. Only the owner of the tables can call it to effect.
create or replace function conveyor.grant_access(grantee text, part text) returns void language plpgsql as $$
declare
  privileges text[];
  privilege text;
  -- Enough to count and explain jobs. Data, results and errors are not among them.
  public_columns constant text := 'id, queue_name, name, state, priority, attempt, max_attempts, '
    'stalls, max_stalls, worker_id, created_at, run_at, started_at, finished_at, parent_id';
  producing constant text[] := array[
    'select, insert on conveyor.jobs',
    'select, insert, update, delete on conveyor.schedules, conveyor.watchers',
    'execute on function conveyor.add_deduplicated_jobs'];
  -- An application's own table may have the name of our view.
  console_view constant text := (
    select ', public.paused_job_names' from pg_depend d
    join pg_rewrite r on r.oid = d.objid and d.classid = 'pg_rewrite'::regclass
    where r.ev_class = to_regclass('public.paused_job_names')
      and d.refobjid = to_regclass(format('%I.paused_job_names', 'conveyor')) limit 1);
begin
  if not exists (select from pg_roles where rolname = grantee) then
    raise check_violation using message = format('there is no role %s: create it first', to_json(grantee));
  elsif not has_table_privilege(format('%I.jobs', 'conveyor'), 'select with grant option') then
    raise insufficient_privilege using message = 'only the role that ran the migration can grant access';
  end if;
  privileges := case part
    when 'operator' then array[
      concat('select, insert, update, delete on conveyor.paused_job_names', console_view),
      format('select (%s) on conveyor.jobs', public_columns),
      'select on conveyor.pause_status, conveyor.backlog, conveyor.workers, conveyor.worker_leases',
      'update (paused) on conveyor.workers',
      'select, insert, update, delete on conveyor.limits',
      'execute on function conveyor.start_ramp, conveyor.canary, conveyor.set_breaker, conveyor.clear_breaker']
    when 'producer' then producing
    when 'worker' then producing || array[
      'update, delete on conveyor.jobs',
      'select, insert, update, delete on conveyor.worker_leases',
      'select, insert on conveyor.flow_checks',
      'select, delete on conveyor.worker_pauses',
      'select on conveyor.paused_job_names, conveyor.ramps, conveyor.breakers, conveyor.breaker_failures',
      'execute on function conveyor.admit_jobs, conveyor.count_failures, conveyor.tend_breakers, '
        'conveyor.pause_from_handler']
  end;
  if privileges is null then
    raise check_violation using message = format(
      '%s is not a part: choose operator, producer or worker', to_json(part));
  end if;
  foreach privilege in array privileges || array[
    'usage on schema conveyor',
    'select on conveyor.conveyor_pg_version, conveyor.active_pauses, conveyor.pause_history',
    'select on conveyor.limits, conveyor.ramp_status, conveyor.breaker_status, conveyor.canaries']
  loop
    execute format('grant %s to %I', privilege, grantee);
  end loop;
end $$;

do $console$ begin if current_setting('conveyor_pg.has_console_view')::boolean then
create or replace view public.paused_job_names as select * from conveyor.paused_job_names;
end if; end $console$;
