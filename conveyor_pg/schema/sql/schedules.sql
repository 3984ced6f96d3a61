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
  primary key (queue_name, key),
  check ((cron is null) <> (every is null))
);
-- It is partial so that a lookup by key cannot choose it, whatever the statistics say.
create index schedules_next on conveyor.schedules (queue_name, next_run_at, key) where next_run_at is not null;
comment on table conveyor.schedules is 'conveyor-pg: repeating jobs';

-- Whether a schedule's due tick would add a job now. It adds none while the last tick's job still
-- waits under the same name, so a pause or an outage leaves one run waiting. After the schedule's end
-- it adds none either, unless it is on time, as a tick at the very end is.
create function conveyor.tick_adds_job(s conveyor.schedules) returns boolean
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
  return (s.end_at is null or statement_timestamp() <= greatest(s.end_at, s.next_run_at + least('1 s', s.every)))
    and not exists (select from conveyor.jobs
                    where id = s.last_job_id and (state = 'waiting' and name = s.job ->> 'name') is true);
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
