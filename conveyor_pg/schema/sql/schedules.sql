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
create index schedules_due on conveyor.schedules (queue_name, next_run_at);
comment on table conveyor.schedules is 'conveyor-pg: repeating jobs';

-- `ticks` is [{key, due_at, next_run_at}]. A tick adds nothing while the last one's job still
-- waits, so a pause or an outage leaves one run waiting. Returns how many schedules moved on.
create function conveyor.fire_schedules(queue text, ticks jsonb) returns integer language plpgsql as $$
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
