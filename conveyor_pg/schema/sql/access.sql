-- Who may do what. Functions that run as the tables' owner are marked by a comment, since a restore
-- may drop their grants, and our schema may hold an application's functions too.
do $$
declare
  routine record;
begin
  for routine in
    select oid::regprocedure as name,
           prorettype <> 'trigger'::regtype and has_function_privilege('public', oid, 'execute') as is_open
    from pg_proc where pronamespace = 'conveyor'::regnamespace and prosecdef
  loop
    execute format('comment on function %s is %L', routine.name,
                   case when routine.is_open then 'conveyor-pg: anyone may run it' else 'conveyor-pg: private' end);
    -- Whoever may execute a trigger's function can attach it to a table of their own.
    if not routine.is_open then
      execute format('revoke execute on function %s from public', routine.name);
    end if;
  end loop;
end $$;

-- Rights that nobody chose to give: they come from default privileges, or from a restore without ACLs.
create function conveyor.unwanted_grants() returns table (grantee text, kind text, name text, object text)
language sql stable set search_path = pg_catalog, pg_temp as $$
  with ours as (select oid from pg_namespace where nspname = 'conveyor'),
  found (grantee, kind, name, object) as (
    select given.grantee, 'function', p.oid::regproc::text, p.oid::regprocedure::text
    from pg_proc p, aclexplode(coalesce(proacl, acldefault('f', proowner))) given
    where pronamespace = (table ours) and obj_description(p.oid, 'pg_proc') = 'conveyor-pg: private'
      and given.grantee <> proowner
      and (given.grantee = 0 or exists (
        select from pg_default_acl, aclexplode(defaclacl) by_default
        where (defaclrole, defaclobjtype, by_default.grantee) = (proowner, 'f', given.grantee)
          and defaclnamespace in (0, pronamespace)
          -- A role that may add jobs or pauses has a part, and needs some of these.
          and not (has_schema_privilege(given.grantee, pronamespace, 'usage')
                   and (has_table_privilege(given.grantee, format('%I.jobs', 'conveyor'), 'insert')
                        or has_table_privilege(given.grantee, format('%I.paused_job_names', 'conveyor'), 'insert')))))
    union
    -- The console view is a short name for the table, and must not be a way around its schema.
    select given.grantee, 'table', v.oid::regclass::text, v.oid::regclass::text
    from pg_class v, aclexplode(relacl) given
    where v.relname = 'paused_job_names' and v.relnamespace = to_regnamespace('public')
      and given.grantee <> relowner
      and not has_schema_privilege(case given.grantee when 0 then 'public' else pg_get_userbyid(given.grantee) end,
                                   (table ours), 'usage')
      and exists (
        select from pg_rewrite r join pg_depend d on (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid)
        where r.ev_class = v.oid and d.refobjid = to_regclass(format('%I.paused_job_names', 'conveyor'))))
  select case grantee when 0 then 'PUBLIC' else grantee::regrole::text end, kind, name, object from found
$$;

create function conveyor.revoke_unwanted_grants() returns void language plpgsql as $$
declare
  unwanted record;
  is_propagating constant boolean := current_setting('citus.enable_ddl_propagation', true) = 'on';
begin
  if is_propagating then
    set local citus.enable_ddl_propagation = off;
  end if;
  for unwanted in select * from conveyor.unwanted_grants() loop
    execute format('revoke all on %s %s from %s cascade', unwanted.kind, unwanted.object, unwanted.grantee);
  end loop;
  if is_propagating then
    set local citus.enable_ddl_propagation = on;
  end if;
end $$;

-- Gives a role the least that its part needs. Only the owner of the tables can call it to effect.
create function conveyor.grant_access(grantee text, part text) returns void language plpgsql as $$
declare
  privileges text[];
  privilege text;
  -- Enough to count and explain jobs. Data, results and errors are not among them.
  public_columns constant text := 'id, queue_name, name, state, priority, attempt, max_attempts, '
    'stalls, max_stalls, worker_id, created_at, run_at, started_at, finished_at, parent_id, '
    'failure_cause, superseded_by, is_key_shared, group_name, ordered, skip_failed, expires_at, min_revision';
  producing constant text[] := array[
    'select, insert on conveyor.jobs',
    'select, insert, update, delete on conveyor.schedules, conveyor.watchers',
    'select, insert, update on conveyor.schedule_sets',
    'select on conveyor.steps',
    'execute on function conveyor.signal, conveyor.save_step',
    'execute on function conveyor.add_deduplicated_jobs'];
  -- An application's own table may have the name of our view.
  console_view constant text := (
    select ', public.paused_job_names' from pg_depend d
    join pg_rewrite r on r.oid = d.objid and d.classid = 'pg_rewrite'::regclass
    where r.ev_class = to_regclass('public.paused_job_names')
      and d.refobjid = to_regclass(format('%I.paused_job_names', 'conveyor')) limit 1);
  -- Each Citus node has an install of its own, so a grant must not be sent to the others.
  is_propagating constant boolean := current_setting('citus.enable_ddl_propagation', true) = 'on';
begin
  if is_propagating then
    set local citus.enable_ddl_propagation = off;
  end if;
  if not exists (select from pg_roles where rolname = grantee) then
    raise check_violation using message = format('there is no role %s: create it first', to_json(grantee));
  elsif not has_table_privilege(format('%I.jobs', 'conveyor'), 'select with grant option') then
    raise insufficient_privilege using message = 'only the role that ran the migration can grant access';
  end if;
  privileges := case part
    when 'operator' then array[
      concat('select, insert, update, delete on conveyor.paused_job_names', console_view),
      'select, insert, update, delete on conveyor.paused_groups',
      format('select (%s) on conveyor.jobs', public_columns),
      'select on conveyor.pause_status, conveyor.group_pause_status, conveyor.backlog, conveyor.workers, conveyor.worker_leases',
      'select on conveyor.other_queues, conveyor.served_queues',
      'update (paused) on conveyor.workers',
      'select, insert, update, delete on conveyor.limits, conveyor.group_limits',
      'execute on function conveyor.let_through',
      'execute on function conveyor.start_ramp, conveyor.canary, conveyor.set_breaker, conveyor.clear_breaker']
    when 'producer' then producing
    when 'worker' then producing || array[
      'update, delete on conveyor.jobs',
      'select, insert, update, delete on conveyor.worker_leases, conveyor.chore_turns',
      'select, insert, delete on conveyor.other_queues',
      'select on conveyor.served_queues',
      'select, insert on conveyor.flow_checks, conveyor.breaker_checks',
      'select, update, delete on conveyor.failed_parents',
      'select, insert, update on conveyor.dedup_keys',
      'select, delete on conveyor.worker_pauses',
      'select on conveyor.tickets, conveyor.group_checks',
      'insert, update, delete on conveyor.job_statistics, conveyor.statistics_marks',
      'insert, delete on conveyor.uncounted_jobs',
      'execute on function conveyor.take_turns, conveyor.release_groups, conveyor.run_group_checks, conveyor.sweep_groups',
      'execute on function conveyor.end_waits, conveyor.forget_steps',
      'execute on function conveyor.claim_batches, conveyor.exchange_steps',
      'select on conveyor.paused_job_names, conveyor.ramps, conveyor.breakers, conveyor.breaker_failures',
      'execute on function conveyor.admit_jobs, conveyor.count_failures, conveyor.tend_breakers, '
        'conveyor.pause_from_handler, conveyor.prune_history, conveyor.sweep_expiries']
  end;
  if privileges is null then
    raise check_violation using message = format(
      '%s is not a part: choose operator, producer or worker', to_json(part));
  end if;
  perform conveyor.revoke_unwanted_grants();
  -- Everyone may run our other routines, unless default privileges have taken that away.
  privileges := privileges || array(
    select 'execute on routine ' || oid::regprocedure from pg_proc
    where pronamespace = to_regnamespace(format('%I', 'conveyor'))
      and proowner = (select relowner from pg_class where oid = to_regclass(format('%I.jobs', 'conveyor')))
      and (not prosecdef or obj_description(oid, 'pg_proc') = 'conveyor-pg: anyone may run it')
      and not has_function_privilege('public', oid, 'execute'));
  foreach privilege in array privileges || array[
    'usage on schema conveyor',
    'select on conveyor.conveyor_pg_version, conveyor.active_pauses, conveyor.pause_history',
    'select on conveyor.grouped_jobs, conveyor.paused_groups, conveyor.group_limits, conveyor.job_aliases',
    'select on conveyor.limits, conveyor.ramp_status, conveyor.breaker_status, conveyor.canaries, conveyor.spent_canaries',
    'select on conveyor.job_times, conveyor.job_statistics, conveyor.statistics_marks, conveyor.uncounted_jobs',
    'select on conveyor.group_breaker_status, conveyor.expiries']
  loop
    execute format('grant %s to %I', privilege, grantee);
  end loop;
  if is_propagating then
    set local citus.enable_ddl_propagation = on;
  end if;
end $$;
