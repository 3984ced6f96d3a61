-- Delayed jobs: those added for later, and those that wait to retry.

-- Makes due jobs waiting, paused or not. Returns the seconds until it should be called again.
create function conveyor.promote_due_jobs(queue text) returns float8 language plpgsql as $$
declare
  batch constant integer := 2000;
  promoted integer;
  next_due timestamptz := (select run_at from conveyor.jobs
                           where queue_name = queue and state = 'delayed' order by run_at limit 1);
begin
  if next_due <= statement_timestamp() then
    update conveyor.jobs set state = 'waiting' where ctid = any (array(
      select ctid from conveyor.jobs
      where queue_name = queue and state = 'delayed' and run_at <= statement_timestamp()
      order by run_at limit batch for no key update skip locked));
    get diagnostics promoted = row_count;
    if promoted = batch then
      return 0;
    end if;
    next_due := (select run_at from conveyor.jobs
                 where queue_name = queue and state = 'delayed' and run_at > statement_timestamp()
                 order by run_at limit 1);
  end if;
  return date_part('epoch', next_due - clock_timestamp());
end $$;
