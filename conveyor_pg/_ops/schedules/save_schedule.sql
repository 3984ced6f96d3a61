-- Saving the same timing again keeps the schedule's place, and for the same name its count of runs.
-- One that has ended goes on from `upcoming`, as `first` may be a tick that it has already fired.
with saved as (
  insert into conveyor.schedules as old (queue_name, key, job, cron, tz, every, start_at, end_at, max_runs, next_run_at)
  values (%(queue)s, %(key)s, %(job)s::jsonb, %(cron)s, %(tz)s, make_interval(secs => %(every)s), %(start)s,
          %(end)s, %(max_runs)s, %(first)s)
  on conflict (queue_name, key) do update
  set (job, cron, tz, every, start_at, end_at, max_runs, runs, next_run_at) = (
    select excluded.job, excluded.cron, excluded.tz, excluded.every, excluded.start_at, excluded.end_at,
           excluded.max_runs, runs,
           case when (runs >= excluded.max_runs or following > excluded.end_at) is not true then following end
    from (select (old.cron, old.tz, old.every, old.start_at)
                 is not distinct from (excluded.cron, excluded.tz, excluded.every, excluded.start_at)) s (is_same),
    lateral (select case when is_same and old.job -> 'name' = excluded.job -> 'name' then old.runs else 0 end as runs,
                    case when is_same then coalesce(old.next_run_at, %(upcoming)s)
                         else excluded.next_run_at end as following) kept)
  -- One group's schedule replaces another's only if the caller has named its key.
  where %(may_replace)s and (%(has_key)s or not old.job ? 'groups' or old.job -> 'groups' = excluded.job -> 'groups')
  returning *)
select queue_name, key, job::text, cron, tz, every, start_at, end_at, max_runs, runs, next_run_at, last_job_id
from saved, pg_notify('conveyor', 'schedules:' || queue_name) woken
