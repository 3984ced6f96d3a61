-- failure_cause is no loss: a job's errors say the same.
do $$
declare
  lost constant text := concat_ws(', ',
    (select nullif(count(*), 0) || ' jobs with options that 0.1 lacks' from conveyor.jobs
     where min_revision is not null or group_name is not null),
    (select nullif(count(*), 0) || ' schedules whose jobs expire or have a group' from conveyor.schedules
     where job ?| '{expires,groups}'),
    (select nullif(count(*), 0) || ' links of chains' from conveyor.jobs where on_child_failure ^@ 'pass ' and state <> 'completed'),
    (select nullif(count(*), 0) || ' steps and signals' from conveyor.steps),
    (select nullif(count(*), 0) || ' pauses of groups' from conveyor.paused_groups),
    (select nullif(count(*), 0) || ' limits for groups' from conveyor.group_limits),
    (select nullif(count(*), 0) || ' breakers for each group' from conveyor.breakers where per_group and group_name = '__all__'),
    (select nullif(count(*), 0) || ' history entries about groups' from conveyor.pause_history where group_name is not null),
    (select nullif(count(*), 0) || ' schedules that must not overlap' from conveyor.schedules where not overlap),
    -- 0.1 would start the first kind beside the job that it waits for, and retry the second with old data.
    (select nullif(count(*), 0) || ' jobs that wait for another with their dedup_key' from conveyor.jobs j
     where case when state = 'waiting-children' and is_key_shared then conveyor.job_ahead(j) is not null end),
    (select nullif(count(*), 0) || ' running jobs that newer data has superseded' from conveyor.jobs
     where state = 'active' and superseded_by is not null));
begin
  if lost <> '' then
    raise 'this downgrade would lose data: %. To go ahead: alembic -x force=true downgrade, or force=True', lost;
  end if;
end $$;
