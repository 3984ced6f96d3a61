-- The doctor's facts about the server. A prepared transaction holds vacuum back as an open one does.
select (select max(version_num) from conveyor.conveyor_pg_version),
       array(select name from pg_settings
             where name in ('fsync', 'synchronous_commit') and setting = 'off' order by name),
       n_live_tup, n_dead_tup, date_trunc('second', statement_timestamp() - began), what, remedy
from pg_stat_all_tables left join (
  select xact_start as began, concat('in backend ', pid, ' of ', to_json(usename)) as what,
         concat('end it, or run: SELECT pg_terminate_backend(', pid, ')') as remedy
  from pg_stat_activity
  where datname = current_database() and pid <> pg_backend_pid() and backend_type = 'client backend'
    and xact_start is not null
  union all
  select prepared, concat('prepared as ', to_json(gid)),
         concat('run COMMIT PREPARED or ROLLBACK PREPARED ', quote_literal(gid))
  from pg_prepared_xacts where database = current_database()
  order by began limit 1) oldest on true
where schemaname = 'conveyor' and relname = 'jobs'
