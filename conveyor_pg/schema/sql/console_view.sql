-- So that `INSERT INTO paused_job_names` works in any console, with no search_path. It goes by
-- its user's own rights on the table, as default privileges often give every role all of `public`.
do $$ begin
  if to_regnamespace('public') is null or not has_schema_privilege('public', 'create') then
    raise warning 'this role cannot create a view in the schema public: in SQL, write conveyor.paused_job_names';
  elsif to_regclass('public.paused_job_names') is not null then
    raise warning 'public.paused_job_names exists and is not ours: in SQL, write conveyor.paused_job_names';
  else
    create view public.paused_job_names with (security_invoker) as select * from conveyor.paused_job_names;
  end if;
end $$;
