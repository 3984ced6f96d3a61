-- Schedules. A worker works out the next tick, and firing is a compare-and-set on next_run_at, so
-- each tick fires once however many workers try.

create table conveyor.schedules (
  queue_name  conveyor.label,
  key         conveyor.label,
  job         jsonb not null,  -- a run of one job, as jobs_in() reads it
  cron        text,
  tz          text,
  every       conveyor.span,
  start_at    conveyor.moment,
  end_at      conveyor.moment,
  max_runs    conveyor.allowance,
  runs        bigint not null default 0,
  next_run_at conveyor.moment,  -- null once it has ended
  last_job_id bigint,
  overlap     boolean not null default true,
  set_name    text collate "C",  -- null unless set_schedules() declared it
  primary key (queue_name, key),
  check ((cron is null) <> (every is null))
);
-- It is partial so that a lookup by key cannot choose it, whatever the statistics say.
create index schedules_next on conveyor.schedules (queue_name, next_run_at, key) where next_run_at is not null;
-- This one is on an array for the same reason.
create index schedules_by_set on conveyor.schedules ((array[queue_name::text, set_name])) where set_name is not null;
comment on table conveyor.schedules is 'conveyor-pg: repeating jobs';

create table conveyor.schedule_sets (
  queue_name text collate "C",
  name       text collate "C",
  version    bigint,
  primary key (queue_name, name)
);
comment on table conveyor.schedule_sets is 'conveyor-pg: private; the highest version that has declared each set of schedules';

-- `given` has a schedule's columns, and `upcoming`, its first tick after now. Saving the same timing again
-- keeps the schedule's place, and for the same name its count of runs. One that has ended goes on from
-- `upcoming`, as the given next_run_at may be a tick that it has already fired.
create function conveyor.save_schedule(queue text, given jsonb, in_set text, may_replace boolean, has_key boolean)
returns setof conveyor.schedules language plpgsql as $$
begin
  return query
    insert into conveyor.schedules as saved
    select * from jsonb_populate_record(null::conveyor.schedules,
      given || jsonb_build_object('queue_name', queue, 'runs', 0, 'set_name', in_set))
    on conflict (queue_name, key) do update
    set (job, cron, tz, every, start_at, end_at, max_runs, overlap, set_name, runs, next_run_at) = (
      select excluded.job, excluded.cron, excluded.tz, excluded.every, excluded.start_at, excluded.end_at,
             excluded.max_runs, excluded.overlap, in_set, kept.runs,
             case when (kept.runs >= excluded.max_runs or following > excluded.end_at) is not true then following end
      from (select (saved.cron, saved.tz, saved.every, saved.start_at)
                   is not distinct from (excluded.cron, excluded.tz, excluded.every, excluded.start_at)) s (is_same),
      lateral (select case when is_same and saved.job -> 'name' = excluded.job -> 'name' then saved.runs else 0 end as runs,
                      case when is_same then coalesce(saved.next_run_at, (given ->> 'upcoming')::timestamptz)
                           else excluded.next_run_at end as following) kept)
    -- One group's schedule replaces another's only if the caller has named its key.
    where may_replace and (has_key or not saved.job ? 'groups' or saved.job -> 'groups' = excluded.job -> 'groups')
    returning saved.*;
  perform pg_notify('conveyor', 'schedules:' || queue) where found;
end $$;

-- Makes the array `given` the whole of a set, unless a higher version has declared that set. Returns the
-- highest version. The lock on the set's row makes callers take turns.
create function conveyor.set_schedules(queue text, wanted text, its_version bigint, given jsonb) returns bigint
language plpgsql set enable_seqscan = off set jit = off as $$
declare
  latest bigint;
begin
  insert into conveyor.schedule_sets as sets values (queue, wanted, its_version)
  on conflict (queue_name, name) do update set version = greatest(sets.version, its_version)
  returning version into latest;
  if its_version < latest then
    return latest;
  end if;
  perform conveyor.save_schedule(queue, one, wanted, true, true)
  from (select one from jsonb_array_elements(given) one order by one ->> 'key') sorted;
  delete from conveyor.schedules where array[queue_name::text, set_name] = array[queue, wanted] and set_name is not null
    and key not in (select one ->> 'key' from jsonb_array_elements(given) one);
  return latest;
end $$;

-- Whether a schedule's due tick would add a job now. It adds none while the last tick's job still
-- waits under the same name, so a pause or an outage leaves one run waiting. Without overlap, it adds
-- none until that job has finished. A job that has expired counts as finished. After the schedule's end it
-- adds none either, unless it is on time, as a tick at the very end is.
create function conveyor.tick_adds_job(s conveyor.schedules) returns boolean
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
  return (s.end_at is null or statement_timestamp() <= greatest(s.end_at, s.next_run_at + least('1 s', s.every)))
    and not exists (select from conveyor.jobs
                    where id = s.last_job_id and ((state = 'waiting' and name = s.job ->> 'name'
                                                   or not s.overlap and finished_at is null)
                                                  and not conveyor.is_expired(state, expires_at)) is true);
end $$;

-- A page of a queue's due schedules, oldest first, from just after the given one.
create function conveyor.due_schedules(queue text, after_time timestamptz, after_key text, most integer)
returns setof conveyor.schedules language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
  return query
    select * from conveyor.schedules
    where queue_name = queue and next_run_at <= statement_timestamp()
      and (next_run_at, key) > (coalesce(after_time, '-infinity'), coalesce(after_key, ''))
    order by next_run_at, key limit most;
end $$;

-- `ticks` is [{key, due_at, next_run_at}]. Returns how many schedules moved on.
create function conveyor.fire_schedules(queue text, ticks jsonb) returns integer
language plpgsql set enable_seqscan = off set jit = off as $$
declare
  tick record;
  due conveyor.schedules;
  moved integer := 0;
begin
  for tick in select * from jsonb_to_recordset(ticks) t (key text, due_at timestamptz, next_run_at timestamptz) loop
    select * into due from conveyor.schedules
    where (queue_name, key) = (queue, tick.key) and (next_run_at = tick.due_at) is true
    for no key update skip locked;
    continue when not found;
    if conveyor.tick_adds_job(due) then
      due.last_job_id := (conveyor.insert_jobs(
        queue, jsonb_build_array(due.job || jsonb_build_object('run_at', due.next_run_at))))[1];
      due.runs := due.runs + 1;
    end if;
    update conveyor.schedules
    set runs = due.runs, last_job_id = due.last_job_id,
        next_run_at = case when (due.runs >= max_runs or tick.next_run_at > end_at) is not true
                           then tick.next_run_at end
    where (queue_name, key) = (queue, due.key);
    moved := moved + 1;
  end loop;
  return moved;
end $$;
