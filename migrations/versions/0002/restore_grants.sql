-- Gives back what save_grants.sql noted, and gives each role what its parts need now.
do $$
declare
  saved record;
begin
  for saved in
    select * from jsonb_to_recordset(current_setting('conveyor_pg.grants')::jsonb) as old (
      kind text, object oid, namespace oid, name name, column_name name, grantee oid,
      privilege_type text, is_grantable boolean),
    lateral (
      select oid::regprocedure::text from pg_proc
      where kind = 'routine' and (pronamespace, proname) = (namespace, name)
        and not exists (select from pg_proc where oid = object)
      union all
      select oid::regclass::text from pg_class c
      where kind = 'table' and (relnamespace, relname) = (namespace, name) and oid <> object
        and (column_name is null or exists (select from pg_attribute where (attrelid, attname) = (c.oid, column_name)))
    ) successor (target)
  loop
    execute format('grant %s %s on %s %s to %s %s',
      saved.privilege_type, '(' || quote_ident(saved.column_name) || ')', saved.kind, saved.target,
      case saved.grantee when 0 then 'public' else saved.grantee::regrole::text end,
      case when saved.is_grantable then 'with grant option' end);
  end loop;

  for saved in
    select pair ->> 0 as grantee, pair ->> 1 as part
    from jsonb_array_elements(current_setting('conveyor_pg.parts')::jsonb) pair
  loop
    perform conveyor.grant_access(saved.grantee, saved.part);
  end loop;
end $$;
