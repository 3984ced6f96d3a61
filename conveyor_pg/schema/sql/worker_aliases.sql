-- A worker's aliases are recorded in the commit that makes its lease, so before its first claim. They
-- outlive the worker, so that a pause is reported truly while none is running.

-- An alias is forgotten when a worker starts that takes its name, and no worker declares it any more.
create function conveyor.register_aliases() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  if not jsonb_path_exists(coalesce(new.job_options, '{}'), '$.*.alias_of')
      and not exists (select from conveyor.job_aliases where queue_name = new.queue_name) then
    return null;
  end if;
  perform pg_advisory_xact_lock(conveyor.alias_lock_key());
  insert into conveyor.job_aliases (queue_name, alias, job_name)
  select new.queue_name, key, value ->> 'alias_of' from jsonb_each(new.job_options) where value ? 'alias_of'
  on conflict do nothing;
  delete from conveyor.job_aliases where ctid = any (array(
    select ctid from conveyor.job_aliases a
    where queue_name = new.queue_name and job_name = any (new.job_names) and not exists (
      select from (select job_options from conveyor.worker_leases where queue_name = new.queue_name
                   union all
                   select job_options from conveyor.other_queues where queue_name = new.queue_name) declared
      where job_options -> a.alias ->> 'alias_of' = a.job_name)
    for update skip locked));
  return null;
end $$;

create trigger register_aliases after insert on conveyor.worker_leases
  for each row when (new.job_names is not null) execute function conveyor.register_aliases();
create trigger register_aliases after insert on conveyor.other_queues
  for each row when (new.job_names is not null) execute function conveyor.register_aliases();
