-- Delayed jobs: those added for later, and those that wait to retry. Once due they are promoted to
-- waiting, paused or not. When a great many fall due together, they must hold up neither the jobs
-- that are waiting already nor the few others that fall due among them.

-- The oldest due jobs of each name that is not held, `batch` in all, found by one probe for each name.
create function conveyor.due_by_name(queue text, held text[], batch integer) returns tid[] language plpgsql as $$
declare
  due_names constant text[] := array(
    with recursive firsts (name, run_at) as (
      select ''::text collate "C", null::timestamptz
      union all
      select following.* from firsts, lateral (
        select j.name::text, j.run_at::timestamptz from conveyor.jobs j
        where queue_name = queue and state = 'delayed' and j.name > firsts.name
        order by j.name, j.run_at limit 1) following)
    select name from firsts where run_at <= statement_timestamp() and name not in (select unnest(held))
    order by run_at limit batch);
begin
  return array(
    select due.ctid from unnest(due_names) wanted, lateral (
      select ctid from conveyor.jobs
      where queue_name = queue and state = 'delayed' and name >= wanted and name <= wanted
        and run_at <= statement_timestamp()
      order by name, run_at limit batch / greatest(cardinality(due_names), 1)) due);
end $$;

-- Promotes a batch of due jobs. Returns the seconds until it should be called again.
create function conveyor.promote_due_jobs(queue text) returns float8 language plpgsql as $$
declare
  batch constant integer := 1000;
  began constant timestamptz := clock_timestamp();
  next_due timestamptz := (select run_at from conveyor.jobs
                           where queue_name = queue and state = 'delayed' order by run_at limit 1);
  held text[];
  names text[];
  chosen tid[];
  free tid[];
  is_backlog boolean;
  is_urgent boolean := true;
begin
  if next_due is null or next_due > statement_timestamp() then
    return date_part('epoch', next_due - began);
  end if;
  select coalesce(array_agg(ctid), '{}'), array_agg(name::text) into chosen, names
  from (select ctid, name from conveyor.jobs
        where queue_name = queue and state = 'delayed' and run_at <= statement_timestamp()
        order by run_at limit batch for no key update skip locked) oldest;
  is_backlog := cardinality(chosen) = batch;

  if is_backlog then
    held := array(select * from conveyor.held_names(queue));
    if (select count(*) from unnest(names) name where name in (select unnest(held))) > batch / 2 then
      free := conveyor.due_by_name(queue, held, batch);  -- Held jobs are in the way.
      is_urgent := cardinality(free) >= batch / 2;
      chosen := chosen[:batch / 10] || free;
    end if;
    -- A job that has only just fallen due need not wait behind the rest.
    chosen := chosen || array(
      select ctid from conveyor.jobs
      where queue_name = queue and state = 'delayed' and run_at <= statement_timestamp()
      order by run_at desc limit batch / 10);
  end if;
  update conveyor.jobs set state = 'waiting' where ctid = any (array(
    select ctid from conveyor.jobs
    where ctid = any (chosen) and (state = 'delayed' and run_at <= statement_timestamp()) is true
    for no key update skip locked));

  next_due := (select run_at from conveyor.jobs
               where queue_name = queue and state = 'delayed' and run_at > statement_timestamp()
               order by run_at limit 1);
  -- A backlog gets half of the worker's time, or a twentieth if it is held and so can wait.
  return least(date_part('epoch', next_due - clock_timestamp()),
               case when is_backlog then date_part('epoch', clock_timestamp() - began)
                                         * case when is_urgent then 1 else 20 end end);
end $$;
