do $step$
declare
  version_table constant regclass := format('%I.conveyor_pg_version', 'conveyor');
  this_database constant oid := (select oid from pg_database where datname = current_database());
  callers_role constant text := current_setting('role');
  callers_lock_timeout constant text := current_setting('lock_timeout');
  report_at timestamptz := clock_timestamp() + '2 s';
  so_far jsonb;
  report text;
  relations regclass[];
  wanted regclass;
  holders text[];
  blockers text;
  batch_end bigint;
begin
  loop
    {{new_transaction}}
    perform set_config('lock_timeout', '0', true);
    if current_setting('citus.enable_ddl_propagation', true) = 'on' then
      set local citus.enable_ddl_propagation = off;  -- Each Citus node has an install of its own.
    end if;
    perform pg_advisory_xact_lock(hashtextextended('conveyor', 1));  -- one migration at a time
    -- A comment holds what is done so far. Unlike a table, it is not sent to logical subscribers.
    so_far := coalesce(col_description(version_table, 1), '{}');
    exit when not exists (select from conveyor.conveyor_pg_version where version_num = {{start}})
           or not ({{is_needed}});
    if report is not null and clock_timestamp() > report_at then
      {{report}}
      report_at := clock_timestamp() + '10 s';
    end if;

    -- Queries lock a view before its tables. Beyond that, the order is learnt from failed attempts.
    relations := array(
      select oid from pg_class where oid = any ({{relations}})
      order by (so_far #>> array['contested', oid::text])::timestamptz desc nulls last,
               relkind <> 'v', relname <> 'jobs', relname);

    -- Everyone would queue behind our request for a lock, so first outwait those who hold one now.
    holders := coalesce(holders, array(
      select virtualtransaction from pg_locks
      where database = this_database and relation = any (relations) and granted
        and pid is distinct from pg_backend_pid() and mode not in ('ShareUpdateExclusiveLock', 'SIReadLock')));
    perform pg_stat_clear_snapshot();
    select string_agg(coalesce('process ' || pid, 'a prepared transaction') || ' (' || concat_ws(', ',
             'using ' || relation::regclass, 'role ' || to_json(usename),
             'application ' || to_json(nullif(application_name, '')), state,
             'open for ' || round(extract(epoch from clock_timestamp() - xact_start)) || ' s') || ')', ', ')
    into blockers from (
      select distinct on (virtualtransaction) pid, relation from pg_locks
      where virtualtransaction = any (holders) and relation = any (relations) and mode <> 'SIReadLock'
      order by virtualtransaction, relation) held
    left join pg_stat_activity using (pid);
    if blockers is not null then
      report := 'waiting for ' || blockers;
      perform pg_sleep(0.05);
      continue;
    end if;
    holders := null;

    begin
      -- This lock stops no reader or writer, and to wait for it makes autovacuum give way.
      perform set_config('lock_timeout', (setting::int + 1000)::text, true) from pg_settings where name = 'deadlock_timeout';
      foreach wanted in array relations loop
        continue when (select relkind = 'v' from pg_class where oid = wanted);
        execute format('lock table %s in share update exclusive mode', wanted);
      end loop;
      -- Give up well within deadlock_timeout, so that a deadlock never costs a client its statement.
      perform set_config('lock_timeout', '500ms', true);
      foreach wanted in array relations loop
        -- This changes nothing. LOCK TABLE on a view would also lock every table that the view reads.
        execute (select format('alter table %s owner to %s', wanted, relowner::regrole) from pg_class where oid = wanted);
        perform set_config('lock_timeout', '30ms', true);
      end loop;
      wanted := null;
      perform set_config('lock_timeout', '100ms', true);
      -- What is created must belong to the owner of the tables, whoever runs the migration.
      perform set_config('role', pg_get_userbyid(relowner), true) from pg_class where oid = version_table;
{{body}}
      perform set_config('role', callers_role, true);
    exception when lock_not_available or deadlock_detected then
      report := coalesce('waiting for a lock on ' || wanted || coalesce(', held by process ' || (
                  select string_agg(distinct pid::text, ', ') from pg_locks
                  where database = this_database and relation = wanted and granted and pid <> pg_backend_pid()), ''),
                'waiting for something that an open transaction has locked');
      if wanted is not null then
        so_far := so_far || jsonb_build_object('contested',
          coalesce(so_far -> 'contested', '{}') || jsonb_build_object(wanted::oid, clock_timestamp()));
      end if;
      perform pg_sleep(0.2);
    end;
    execute format('comment on column %s.version_num is %L', version_table, so_far);
  end loop;
  perform set_config('lock_timeout', callers_lock_timeout, true);
end $step$
