-- Gives a role the least that its part needs. Only the owner of the tables can call it to effect.
create function conveyor.grant_access(grantee text, part text) returns void language plpgsql as $$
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
      'select, insert on conveyor.flow_checks, conveyor.breaker_checks',
      'select, delete on conveyor.worker_pauses',
      'select on conveyor.paused_job_names, conveyor.ramps, conveyor.breakers, conveyor.breaker_failures',
      'execute on function conveyor.admit_jobs, conveyor.count_failures, conveyor.tend_breakers, '
        'conveyor.pause_from_handler, conveyor.prune_history']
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
