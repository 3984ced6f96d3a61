-- For `raise PauseJobName` and `raise PauseGroup`: the only pauses that a worker's role can make, and
-- only for a job that it owns.

-- Returns whether the job's name, or its group, is now paused for the whole `length`. If not, the worker
-- delays the job.
--
-- Jobs that are running when one of them pauses their name tend to ask for the same, a moment later.
-- Each extension would be an entry in the history, a barrier and a wake-up, so a small one is not made.
--
-- One statement calls this for many groups. So it inserts the pause itself, where add_pause would start
-- a subtransaction for each.
create function conveyor.pause_from_handler(
  worker text, job_id bigint, job_claim bigint, length interval, why text, is_for_group boolean default false
) returns boolean language plpgsql security definer set search_path = pg_catalog, pg_temp
set lock_timeout = '5s' set enable_seqscan = off set jit = off as $$
declare
  ends_at constant timestamptz := statement_timestamp() + length;
  queue text;
  its_name text;
  its_group text;
  shortfall interval;
begin
  select queue_name, case when is_for_group then '__all__' else name end,
         case when is_for_group then group_name else '__all__' end
  into queue, its_name, its_group from conveyor.jobs
  where id = job_id and (state = 'active' and claim = job_claim and worker_id = worker) is true;
  if its_group is null then
    return false;
  elsif is_for_group then
    select coalesce(ends_at - expires_at, '0') into shortfall from conveyor.paused_groups
    where (group_name, queue_name, job_name, hold) = (its_group, queue, its_name, 'handler');
  else
    select coalesce(ends_at - expires_at, '0') into shortfall from conveyor.paused_job_names
    where (queue_name, job_name, hold) = (queue, its_name, 'handler');
  end if;
  if shortfall <= least(length / 4, '5 s') then
    return shortfall <= '0';
  elsif not conveyor.try_lock_pause(queue, its_name, 'handler', its_group) then
    return false;
  end if;
  perform conveyor.act_as('job ' || job_id, null);
  if is_for_group then
    insert into conveyor.paused_groups (group_name, queue_name, hold, reason, expires_at)
    values (its_group, queue, 'handler', why, ends_at) on conflict do nothing;
  else
    insert into conveyor.paused_job_names (queue_name, job_name, hold, reason, expires_at)
    values (queue, its_name, 'handler', why, ends_at) on conflict do nothing;
  end if;
  perform conveyor.act_as(null, null);
  return true;
end $$;
revoke execute on function conveyor.pause_from_handler from public;
