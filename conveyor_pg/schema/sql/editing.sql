-- Editing a job that is not running. Its row is locked first, so a claim comes wholly before the edit or wholly
-- after it. The triggers see to tickets, expiries and wake-ups, as they do for any UPDATE.

-- Why a job cannot take these changes, if it cannot. `keys` are those of the changes.
create function conveyor.objection_to_edit(old conveyor.jobs, new conveyor.jobs, keys text[]) returns text
language plpgsql stable as $$
declare
  passed constant text := case when old.on_child_failure ^@ 'pass ' then substr(old.on_child_failure, length('pass ') + 1) end;
  is_retimed constant boolean := keys && '{delay,run_at}';
  is_suspended constant boolean := old.has_steps is true and exists (select from conveyor.awaited_steps(old.id));
begin
  return case
    when old.superseded_by is not null
      then format('job %s has superseded it with newer data, so it never runs again', old.superseded_by)
    when new.name <> old.name
      then format('it is a %s job, and the new data is for %s', to_json(old.name), to_json(new.name))
    when passed = '' and new.data <> old.data
      then 'it is a link of a chain, so its data is the result of the link before it'
    when passed <> '' and new.data <> old.data
         and (jsonb_typeof(new.data) <> 'object' or new.data -> passed is distinct from old.data -> passed)
      then format('it is a link of a chain, so %s comes from the link before it. Give an object that leaves that key as it is',
                  to_json(passed))
    when is_retimed and is_suspended
      then 'it is suspended in a step, which decides when it wakes. Promote it, or send its signal'
    when is_retimed and not conveyor.keeps_its_time(old) and old.state = 'cancelled'
      then 'it had started before it was cancelled, so a retry runs it at once. Retry it first, and then set its time'
    when 'max_attempts' = any (keys) and old.finished_at is null and new.max_attempts <= old.attempt
      then format('it has used %s attempts, so max_attempts must be more. To stop it, cancel it', old.attempt)
    when keys && '{delay,run_at,expires,expires_at}' and not is_suspended and new.run_at > statement_timestamp()
         and new.expires_at <= new.run_at and (old.finished_at is null or new.expires_at > statement_timestamp())
      then format('it could never start, as it would be due at %s but expire at %s',
                  date_trunc('second', new.run_at), date_trunc('second', new.expires_at))
  end;
end $$;

-- `changes` has the options of an add, with durations in seconds, and null for a default. A `name` is only
-- compared. Returns false if the job is running or is not in the queue.
create function conveyor.update_job(queue text, job bigint, changes jsonb, is_dry_run boolean default false)
returns boolean language plpgsql set enable_seqscan = off set jit = off as $$
declare
  old conveyor.jobs;
  new conveyor.jobs;
  objection text;
begin
  perform conveyor.lock_jobs(array[job]) where not is_dry_run;
  select * into old from conveyor.jobs where id = job and (queue_name = queue and state <> 'active') is true;
  if not found then
    return false;
  end if;
  new := jsonb_populate_record(old, changes - '{data,delay,expires,run_at,max_attempts,max_stalls}'::text[]);
  new.data := coalesce(changes -> 'data', old.data);
  new.priority := coalesce(new.priority, 0);
  if changes ?| '{delay,run_at}' then
    new.run_at := coalesce((changes ->> 'run_at')::timestamptz,
                           statement_timestamp() + make_interval(secs => coalesce((changes ->> 'delay')::float8, 0)));
    if old.state in ('waiting', 'delayed') then
      new.state := case when new.run_at > statement_timestamp() then 'delayed' else 'waiting' end;
    end if;
  end if;
  if changes ? 'expires' and changes ->> 'expires_at' is null then
    new.expires_at := statement_timestamp() + make_interval(secs => (changes ->> 'expires')::float8);
  end if;
  if changes ? 'max_attempts' then
    new.has_default_attempts := changes ->> 'max_attempts' is null;
    new.max_attempts := coalesce((changes ->> 'max_attempts')::integer, conveyor.default_max_attempts());
  end if;
  if changes ? 'max_stalls' then
    new.has_default_stalls := changes ->> 'max_stalls' is null;
    new.max_stalls := coalesce((changes ->> 'max_stalls')::integer, conveyor.default_max_stalls());
  end if;

  objection := conveyor.objection_to_edit(old, new, array(select jsonb_object_keys(changes)));
  if objection is not null then
    raise check_violation using message = format('job %s cannot be changed in that way: %s', job, objection);
  elsif is_dry_run then
    return true;
  end if;
  update conveyor.jobs
  set (data, meta, state, priority, run_at, expires_at, timeout, backoff, max_backoff,
       max_attempts, has_default_attempts, max_stalls, has_default_stalls) = (
    new.data, new.meta, new.state, new.priority, new.run_at, new.expires_at, new.timeout, new.backoff, new.max_backoff,
    new.max_attempts, new.has_default_attempts, new.max_stalls, new.has_default_stalls)
  where id = job;
  -- A check that came while it stood expired was used up, and left it where it was.
  if old.state = 'waiting-children' and new.expires_at is distinct from old.expires_at then
    perform conveyor.recheck_parent(job);
  end if;
  return true;
end $$;
