-- Pauses. A job is held while any unexpired row covers it; no job row is ever rewritten.
-- Each change to this table is recorded (history.sql), and is a barrier and a wake-up (barrier.sql).

-- Who is acting. It is the name that the client gave, else the database role.
create function conveyor.actor() returns text language sql stable
  return coalesce(nullif(current_setting('conveyor_pg.actor', true), ''),
                  nullif(current_setting('role'), 'none'), session_user);

create table conveyor.paused_job_names (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null default '__all__',
  hold       text collate "C" not null default 'default',
  reason     text,
  paused_by  text not null default conveyor.actor(),
  paused_at  conveyor.moment not null default statement_timestamp(),
  expires_at conveyor.moment,
  primary key (queue_name, job_name, hold),
  constraint reason_must_be_at_most_4096_bytes check (octet_length(reason) <= 4096),
  constraint paused_by_must_be_at_most_255_bytes check (octet_length(paused_by) <= 255)
);
create index pauses_by_expiry on conveyor.paused_job_names (expires_at) where expires_at is not null;
comment on table conveyor.paused_job_names is 'conveyor-pg: INSERT to pause, DELETE to resume';

create view conveyor.active_pauses as
  select * from conveyor.paused_job_names
  where expires_at is null or expires_at > statement_timestamp();

-- The one rule for which pause holds which job: it is one on any of these targets. Limits and ramps
-- cover jobs in the same way. Callers look each target up, with OFFSET 0 to keep it so, as PostgreSQL 15
-- may read a whole queue's rows for an IN list.
create function conveyor.covering_targets(queue text, name text) returns table (wide_queue text, wide_name text)
language sql immutable as $$
  select * from (values (nullif(queue, '__all__')), ('__all__')) q, (values (nullif(name, '__all__')), ('__all__')) n
$$;

-- Whether two targets, either of which may say '__all__', have any job in common.
-- With the second as constants, it becomes a lookup of the first.
create function conveyor.intersects(queue text, name text, other_queue text, other_name text) returns boolean
language sql immutable
  return (other_queue = '__all__' or queue collate "C" in (other_queue, '__all__'))
     and (other_name = '__all__' or name collate "C" in (other_name, '__all__'));

create function conveyor.pauses_covering(queue text, name text) returns setof conveyor.active_pauses
language sql stable as $$
  select p.* from conveyor.covering_targets(queue, name), lateral (
    select * from conveyor.active_pauses where (queue_name, job_name) = (wide_queue, wide_name) offset 0) p
$$;

-- Whether a pause holds a name. It is asked of name after name, so it must never read every pause.
create function conveyor.is_held(queue text, name text) returns boolean language plpgsql stable
set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return exists (select from conveyor.pauses_covering(queue, name));
end $$;

-- The names that are paused in a queue. '__all__' is among them if the whole queue is.
create function conveyor.held_names(queue text) returns setof text language sql stable as $$
  select job_name from conveyor.active_pauses where queue_name in (queue, '__all__')
$$;

-- Names in messages are JSON strings, so that they cannot carry terminal escapes.
create function conveyor.describe_target(queue text, job_name text) returns text language sql stable
  return concat(case job_name when '__all__' then 'every job' else to_json(job_name)::text end, ' in ',
                case queue when '__all__' then 'every queue' else 'queue ' || to_json(queue)::text end);

-- A pause that matches nothing is the worst failure, so refuse what no job can be called.
create function conveyor.check_pause_name(field text, given text) returns void language plpgsql as $$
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

-- Locks a pause for writing, or returns false at once. A worker must not wait behind a console.
create function conveyor.try_lock_pause(queue text, name text, wanted_hold text) returns boolean language sql as $$
  select pg_try_advisory_xact_lock(conveyor.pause_lock_key(queue, name, wanted_hold)) and (
    select count(*) from conveyor.paused_job_names where (queue_name, job_name, hold) = (queue, name, wanted_hold)
  ) = (select count(*) from (
    select from conveyor.paused_job_names where (queue_name, job_name, hold) = (queue, name, wanted_hold)
    for update skip locked) locked)
$$;

create function conveyor.prepare_pause() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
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

  perform pg_advisory_xact_lock(conveyor.pause_lock_key(new.queue_name, new.job_name, new.hold));
  delete from conveyor.paused_job_names
  where (queue_name, job_name, hold) = (new.queue_name, new.job_name, new.hold)
    and (expires_at <= clock_timestamp()) is true;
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

-- Under session_replication_role = replica, a row may come from another database, which has checked
-- it and has its history. These two tell such copies from what a person does under that setting.
-- A subscription applies changes with no query, and a restore gives a pause its old paused_at.
create function conveyor.is_replicating() returns boolean language sql stable
  return current_setting('session_replication_role') = 'replica' and current_query() is null;

create function conveyor.is_copy(paused_at timestamptz) returns boolean language sql stable
  return current_setting('session_replication_role') = 'replica'
     and (current_query() is null or paused_at <> statement_timestamp());

create trigger prepare before insert on conveyor.paused_job_names
  for each row when (not conveyor.is_copy(new.paused_at)) execute function conveyor.prepare_pause();
create trigger prepare_change before update on conveyor.paused_job_names
  for each row when (not conveyor.is_replicating()) execute function conveyor.prepare_pause();

-- Tells the history's triggers who is acting and why, until the transaction ends.
create function conveyor.act_as(actor text, reason text) returns void language sql as $$
  select set_config('conveyor_pg.actor', coalesce(actor, ''), true),
         set_config('conveyor_pg.reason', coalesce(reason, ''), true)
$$;

create function conveyor.pause(
  queue_name text, job_name text default '__all__', reason text default null,
  expires_at timestamptz default null, hold text default 'default', actor text default null
) returns setof conveyor.paused_job_names language plpgsql set lock_timeout = '5s'
set enable_seqscan = off set jit = off as $$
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
create function conveyor.resume(
  queue_name text, job_name text default '__all__', reason text default null,
  hold text default 'default', force boolean default false, actor text default null,
  ramp interval default null
) returns setof conveyor.paused_job_names language plpgsql set lock_timeout = '5s'
set enable_seqscan = off set jit = off as $$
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
create function conveyor.remove_expired_pauses() returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  perform set_config('lock_timeout', '2s', true);  -- lasts through the barrier at commit
  delete from conveyor.paused_job_names where ctid = any (array(
    select ctid from conveyor.paused_job_names where expires_at <= statement_timestamp()
    order by expires_at limit 500 for update skip locked));
  return found;
end $$;

create function conveyor.next_pause_expiry() returns timestamptz language plpgsql
set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return (select expires_at from conveyor.active_pauses where expires_at > statement_timestamp()
          order by expires_at limit 1);
end $$;

-- For `raise PauseJobName`: the only pause that a worker's role can make, and only for a job that it
-- owns. Returns whether the name is now paused for the whole `length`. If not, the worker delays the job.
--
-- Jobs that are running when one of them pauses their name tend to ask for the same, a moment later.
-- Each extension would be an entry in the history, a barrier and a wake-up, so a small one is not made.
create function conveyor.pause_from_handler(worker text, job_id bigint, job_claim bigint, length interval, why text)
returns boolean language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  job record;
  shortfall interval;
begin
  select queue_name, name into job from conveyor.jobs
  where id = job_id and (state = 'active' and claim = job_claim and worker_id = worker) is true;
  if not found then
    return false;
  end if;
  select coalesce(statement_timestamp() + length - expires_at, '0') into shortfall from conveyor.paused_job_names
  where (queue_name, job_name, hold) = (job.queue_name, job.name, 'handler');
  if shortfall <= least(length / 4, '5 s') then
    return shortfall <= '0';
  elsif not conveyor.try_lock_pause(job.queue_name, job.name, 'handler') then
    return false;
  end if;
  perform conveyor.pause(job.queue_name, job.name, why, statement_timestamp() + length, 'handler', 'job ' || job_id);
  return true;
end $$;
revoke execute on function conveyor.pause_from_handler from public;
