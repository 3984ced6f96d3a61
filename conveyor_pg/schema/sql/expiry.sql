-- Expiry. No claim takes a job whose expires_at has passed, and a chore then cancels it. An index on jobs
-- would cost every other job, so the chore finds those that are due in a table of their own.

-- A job has a row here from when it is added or comes back, until its time has come or it is deleted.
-- Completing a job does not touch its row, so a row only says that a job is worth a look.
create table conveyor.expiries (
  queue_name text collate "C" not null,
  expires_at conveyor.moment not null,
  job_id     bigint not null,
  may_block  boolean not null  -- Another job may be waiting for this one to end.
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
create index expiries_due on conveyor.expiries (queue_name, expires_at, job_id);
create index expiries_that_block on conveyor.expiries ((queue_name || ''), expires_at) where may_block;
alter table conveyor.expiries replica identity full;
comment on table conveyor.expiries is 'conveyor-pg: private; when jobs expire';

-- Whether a job has expired, and has yet to be cancelled for it. A job that is active runs on.
create function conveyor.is_expired(state text, expires_at timestamptz) returns boolean language sql stable as $$
  select expires_at is not null and expires_at <= statement_timestamp() and state in ('waiting', 'delayed', 'waiting-children')
$$;

-- Called by the triggers in job_triggers.sql. `new` is null for a job that has been deleted.
create function conveyor.follow_expiry_change(old conveyor.jobs, new conveyor.jobs) returns void language plpgsql as $$
begin
  if (old.queue_name, old.expires_at) is not distinct from (new.queue_name, new.expires_at)
     and (old.state in ('waiting', 'delayed', 'waiting-children') or new.state not in ('waiting', 'delayed', 'waiting-children')) then
    return;
  end if;
  delete from conveyor.expiries where ctid = any (array(
    select ctid from conveyor.expiries where (queue_name, expires_at, job_id) = (old.queue_name, old.expires_at, old.id)
    for update skip locked));
  if new.expires_at is not null then
    insert into conveyor.expiries
    values (new.queue_name, new.expires_at, new.id, new.ordered or num_nonnulls(new.parent_id, new.dedup_key) > 0);
    perform conveyor.wake(new.queue_name);
    if new.min_revision is null then
      update conveyor.jobs set min_revision = 2 where id = new.id and (min_revision is null) is true;
    end if;
  end if;
end $$;

-- Cancels those of the jobs that have expired, and returns how many. It waits for no row.
create function conveyor.expire_jobs(ids bigint[]) returns integer language plpgsql as $$
declare
  expired integer;
begin
  update conveyor.jobs
  set state = 'cancelled', finished_at = statement_timestamp(), failure_cause = 'expiry',
      errors = conveyor.with_error(errors, jsonb_build_object('type', 'Expired', 'message', concat(
        'it expired at ', to_char(expires_at at time zone 'UTC', 'YYYY-MM-DD HH24:MI:SS'), ' UTC, before it could start',
        case when claim > 0 then ' again' end)))
  where ctid = any (array(
    select ctid from conveyor.jobs where id = any (ids) and conveyor.is_expired(state, expires_at) is true
    for no key update skip locked));
  get diagnostics expired = row_count;
  return expired;
end $$;

-- The chore, for one batch. The limit comes after the locks, so a job that a console has locked keeps
-- its row and holds up no other.
create function conveyor.sweep_expiries(queue text, out expired integer, out has_more boolean) language plpgsql
security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s'
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set plan_cache_mode = force_generic_plan
set jit = off as $$
declare
  batch constant integer := 2000;
  ids bigint[];
begin
  with taken as (
    delete from conveyor.expiries where ctid = any (array(
      select ctid from conveyor.expiries e
      where queue_name = queue and expires_at <= statement_timestamp()
        and (exists (select from conveyor.jobs where id = e.job_id and conveyor.is_expired(state, expires_at) is true
                     for no key update skip locked)
             or not exists (select from conveyor.jobs where id = e.job_id and conveyor.is_expired(state, expires_at) is true offset 0))
      order by expires_at, job_id limit batch for update skip locked))
    returning job_id)
  select array_agg(job_id), count(*) = batch into ids, has_more from taken;
  expired := case when ids is null then 0 else conveyor.expire_jobs(ids) end;
end $$;
revoke execute on function conveyor.sweep_expiries from public;

-- How many jobs of a queue the chore has to look at, up to `most`.
create function conveyor.count_due_expiries(queue text, most integer) returns table (due bigint) language sql stable as $$
  select count(*) from (select from conveyor.expiries where queue_name = queue and expires_at <= statement_timestamp()
                        order by expires_at, job_id limit most) first
$$;

-- Claims step over expired jobs one by one, until the chore has fallen far behind. find_due_work() then says so
-- for the rest of its transaction, and the claim goes name by name, from the heads that live_head() finds.
create function conveyor.has_expired_backlog() returns boolean language sql stable
  return current_setting('conveyor_pg.has_expired_backlog', true) is not distinct from 'on';
