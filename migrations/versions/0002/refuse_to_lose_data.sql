-- failure_cause is no loss: a job's errors say the same.
do $$
declare
  lost constant text := concat_ws(', ',
    (select nullif(count(*), 0) || ' jobs with options that 0.1 lacks' from conveyor.jobs where min_revision is not null));
begin
  if lost <> '' then
    raise 'this downgrade would lose data: %. To go ahead: alembic -x force=true downgrade, or force=True', lost;
  end if;
end $$;
