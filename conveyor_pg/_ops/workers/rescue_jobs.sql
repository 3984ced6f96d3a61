-- Puts back the jobs of dead workers. A stall spends no attempt. Rows are never waited for, and
-- the claim is checked again under the lock. Even a job that fails wakes the workers, as it makes room
-- under a limit. It reads the index jobs_by_state.
with abandoned as materialized (
  select id, claim from conveyor.jobs
  where state = 'active' and queue_name = %(queue)s
    and conveyor.is_presumed_dead(worker_id, make_interval(secs => %(observed)s))
  limit %(batch)s)
update conveyor.jobs j
set state = case when cancel_requested then 'cancelled' when gives_up then 'failed' else 'waiting' end,
    finished_at = case when cancel_requested or gives_up then statement_timestamp() end,
    failure_cause = case when gives_up and cancel_requested is not true then 'stall' end,
    attempt = greatest(attempt, 1) - (not gives_up)::integer,
    stalls = least(stalls, 1000000000) + 1,
    worker_id = null,
    errors = conveyor.with_error(errors, conveyor.attempt_record(started_at, worker_id, logs) || jsonb_build_object(
      'type', 'Stalled', 'attempt', attempt,
      'message', concat('worker ', worker_id, ' died or was cut off while running this job',
                        case when gives_up then concat('; max_stalls is ', max_stalls) end)))
from abandoned a, lateral (
  select id, stalls >= max_stalls - 1 as gives_up from conveyor.jobs
  where id = a.id and (state = 'active' and claim = a.claim) is true
  for no key update skip locked) locked
where j.id = locked.id
returning j.id, conveyor.wake(j.queue_name)
