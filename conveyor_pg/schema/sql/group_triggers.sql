-- What follows for a group when one of its jobs is added, changed or deleted, whoever does it. The
-- triggers themselves are in job_triggers.sql.

-- Returns true, or raises. A group that no pause could name is refused.
create function conveyor.check_group(group_name text, ordered boolean) returns boolean language plpgsql as $$
begin
  if group_name::conveyor.label is null and ordered then
    raise check_violation using message = 'an ordered job needs a group_name';
  end if;
  return true;
end $$;

-- An ordered job that has failed for good holds its group, by a pause under this hold.
create function conveyor.hold_of_job(id bigint) returns text language sql immutable return 'job ' || id::text;

-- Called by the triggers in job_triggers.sql. `new` is null for a job that has been deleted.
create function conveyor.follow_group_change(old conveyor.jobs, new conveyor.jobs) returns void language plpgsql as $$
declare
  has_moved constant boolean := (old.queue_name, old.group_name, old.ordered)
    is distinct from (new.queue_name, new.group_name, new.ordered);
  was_holding constant boolean := old.ordered and old.state = 'failed' and not old.skip_failed;
  is_holding constant boolean := (new.ordered and new.state = 'failed' and not new.skip_failed) is true;
begin
  if has_moved then
    perform conveyor.check_group(new.group_name, new.ordered);
  end if;
  if new.group_name is not null and new.state = 'waiting' then
    insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
    values (new.queue_name, new.group_name, new.name, new.priority, new.ordered, new.id);
  end if;
  -- It has made room under a limit, or left the line of ordered jobs, or a lane that it may have blocked by expiring.
  if old.group_name is not null and (
       old.state = 'active' and (has_moved or new.state <> 'active')
       or (old.ordered or old.expires_at is not null) and old.state not in ('completed', 'failed', 'cancelled')
          and (has_moved or new.state in ('completed', 'failed', 'cancelled'))) then
    perform conveyor.recheck_groups(old.queue_name, old.group_name);
  end if;

  if was_holding and (has_moved or not is_holding) then
    delete from conveyor.paused_groups
    where (group_name, queue_name, job_name, hold) = (old.group_name, old.queue_name, '__all__', conveyor.hold_of_job(old.id));
    -- A worker's call may have revived it. That call will now cross the barrier, so it must not claim.
    perform set_config('conveyor_pg.has_resumed', 'on', true) where found;
  end if;
  if is_holding and (has_moved or not was_holding) then
    -- Operators can read the reason, so it has only the error's type.
    insert into conveyor.paused_groups (queue_name, group_name, hold, paused_by, reason)
    values (new.queue_name, new.group_name, conveyor.hold_of_job(new.id), 'order', concat(
      'its ordered job ', new.id, ' (', new.name, ') failed', ': ' || left(new.errors -> -1 ->> 'type', 200)))
    on conflict do nothing;
  end if;
end $$;
