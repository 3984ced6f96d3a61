-- Flows. A parent's state is worked out from its children's rows, never counted, so no retry or
-- removal can leave it wrong. A child that finishes only asks for its parent to be checked, by a row
-- in flow_checks. So it never waits for its parent's row. That request is seen only once it has
-- committed, so two siblings that finish together cannot each miss the other.

create table conveyor.flow_checks (parent_id bigint not null)
  with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
create index flow_checks_by_parent on conveyor.flow_checks (parent_id);
alter table conveyor.flow_checks replica identity full;
comment on table conveyor.flow_checks is 'conveyor-pg: private; parents whose children have changed';

create function conveyor.recheck_parent(parent bigint) returns void language plpgsql as $$
begin
  insert into conveyor.flow_checks values (parent);
  perform conveyor.wake(queue_name) from conveyor.jobs where id = parent;
end $$;

-- A child outlives retention, and cannot be removed alone, until its parent has completed or gone.
create function conveyor.is_needed_by(parent bigint) returns boolean language sql stable
  return parent is not null
     and exists (select from conveyor.jobs where id = parent and (state <> 'completed') is true);

-- Judges one batch of parents, of any queue, and waits for no row. Returns the seconds until it
-- should be called again, or null if there was nothing to do.
create function conveyor.advance_flows() returns float8 language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  locked bigint[];
begin
  -- The limit comes after the locks, so a parent that a console has locked holds up no other.
  with taken as (
    delete from conveyor.flow_checks where ctid = any (array(
      select ctid from conveyor.flow_checks n
      where exists (select from conveyor.jobs where id = n.parent_id for no key update skip locked)
         or not exists (select from conveyor.jobs where id = n.parent_id offset 0)
      order by parent_id limit 2000 for update skip locked))
    returning parent_id)
  select array_agg(distinct parent_id) into locked from taken;
  if locked is null then
    return case when exists (select from conveyor.flow_checks) then 0.1 end;
  end if;
  perform set_config('conveyor_pg.unwatched', '', true);  -- these parents may be in other queues

  -- A parent that failed for a child revives with it.
  update conveyor.jobs p
  set state = verdict,
      run_at = case verdict when 'waiting' then statement_timestamp() else run_at end,  -- its wait starts now
      finished_at = case verdict when 'failed' then statement_timestamp() end,
      failure_cause = case verdict when 'failed' then 'child' end,
      errors = conveyor.with_error(errors, case verdict when 'failed' then culprit end)
  from (
    select id, culprit, case
      when culprit is not null then 'failed'
      when exists (select from conveyor.jobs c where c.parent_id = j.id
                   and c.state in ('waiting', 'delayed', 'active', 'waiting-children')) then 'waiting-children'
      when run_at > statement_timestamp() then 'delayed' else 'waiting' end as verdict
    from conveyor.jobs j left join lateral (
      select jsonb_build_object('type', 'ChildFailed', 'message', concat(
        'its child ', c.id, ' (', c.name, ') ', case c.state when 'failed' then 'failed' else 'was cancelled' end))
      from conveyor.jobs c
      where c.parent_id = j.id and c.state in ('failed', 'cancelled') and j.on_child_failure = 'fail'
      limit 1) first (culprit) on true
    where id = any (locked) and (state = 'waiting-children' or state = 'waiting' and claim = 0
                                 or state = 'failed' and failure_cause = 'child') is true) judged
  where p.id = judged.id and p.state <> verdict;
  return 0;
end $$;
