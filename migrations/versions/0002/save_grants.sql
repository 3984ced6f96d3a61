-- Notes, for the rest of this transaction, what restore_grants.sql and the generated files need.

-- The console view is optional, and an application's own table may have its name.
select set_config('conveyor_pg.has_console_view', exists (
  select from pg_depend d join pg_rewrite r on r.oid = d.objid and d.classid = 'pg_rewrite'::regclass
  join pg_class used on used.oid = d.refobjid and d.refclassid = 'pg_class'::regclass
  join pg_namespace n on n.oid = used.relnamespace
  where r.ev_class = to_regclass('public.paused_job_names') and n.nspname = 'conveyor'
    and used.oid <> r.ev_class)::text, true);

-- Every grant on a routine or a view, since one that is dropped and created again loses them.
with ours as (select oid from pg_namespace where nspname = 'conveyor'),
views as (
  select * from pg_class where relkind = 'v' and (relnamespace = (table ours)
    or oid = to_regclass('public.paused_job_names') and current_setting('conveyor_pg.has_console_view')::boolean)),
objects (kind, object, namespace, name, column_name, acl) as (
  select 'routine', oid, pronamespace, proname, null::name, proacl from pg_proc where pronamespace = (table ours)
  union all select 'table', oid, relnamespace, relname, null, relacl from views
  union all select 'table', oid, relnamespace, relname, attname, attacl from views join pg_attribute on attrelid = oid)
select set_config('conveyor_pg.grants', coalesce(jsonb_agg(saved), '[]')::text, true)
from (select kind, object, namespace, name, column_name, grantee, privilege_type, is_grantable
      from objects, aclexplode(acl)
      where grantee <> grantor and (kind = 'table' or grantee <> 0)) saved;

-- grant_access keeps no list, so a role's parts are known by the rights that it was given.
with marks (part, needed) as (values
  ('operator', array['INSERT paused_job_names', 'DELETE paused_job_names', 'INSERT limits', 'SELECT pause_status']),
  ('producer', array['INSERT jobs', 'SELECT jobs', 'INSERT schedules', 'DELETE schedules']),
  ('worker', array['UPDATE jobs', 'DELETE jobs', 'INSERT schedules', 'INSERT worker_leases', 'INSERT flow_checks'])),
rights as (
  select pg_get_userbyid(grantee) as grantee, array_agg(privilege_type || ' ' || relname::text collate "default") as held
  from pg_class c join pg_namespace n on n.oid = relnamespace, aclexplode(relacl)
  where nspname = 'conveyor' and grantee not in (0, relowner)
    -- Default privileges may have given a role every table, but no way into the schema.
    and case when grantee <> 0 then has_schema_privilege(grantee, n.oid, 'usage') end
  group by 1)
select set_config('conveyor_pg.parts', coalesce(jsonb_agg(array[grantee::text, part] order by grantee, part), '[]')::text, true)
from rights join marks on held @> (needed || array['SELECT conveyor_pg_version', 'SELECT breaker_status']);
