-- A database that was migrated before a restore or a subscription filled it has this row already.
create function conveyor.skip_known_version() returns trigger language plpgsql as $$
begin
  if exists (select from conveyor.conveyor_pg_version where version_num = new.version_num) then
    return null;
  end if;
  return new;
end $$;

create trigger skip_known before insert on conveyor.conveyor_pg_version
  for each row execute function conveyor.skip_known_version();
alter table conveyor.conveyor_pg_version enable always trigger skip_known;
