-- The children that a step adds. They are a flow under the step's job, whose on_child_failure becomes 'steps'.
--
-- The step finishes when a handler reaches it and finds that they all have. Its result is the ids of those
-- that did not complete, so every replay sees the same failures. If the job fails for them, the step is
-- opened again, and a retry of either side is then a retry in a flow.

-- Whether all of these children have finished or gone. One probe is enough, unless another step has children too.
create function conveyor.have_finished(parent bigint, children bigint[]) returns boolean language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  unfinished constant bigint := conveyor.unfinished_child(parent);
begin
  if unfinished is null or unfinished = any (children) then
    return unfinished is null;
  end if;
  children := children || '{}'::bigint[];  -- It is read from storage once, and not for each element.
  for place in reverse cardinality(children)..1 loop  -- The last one added is likely to finish last.
    if exists (select from conveyor.jobs where id = children[place] and (finished_at is null) is true) then
      return false;
    end if;
  end loop;
  return true;
end $$;

-- Whether a job's last attempt stopped for children and for nothing else, and no step has all of its own yet.
create function conveyor.awaits_only_children(job bigint) returns boolean language plpgsql stable as $$
begin
  return (select bool_and(kind = 'children' and not conveyor.have_finished(job, child_ids)) is true from conveyor.steps
          where job_id = job and awaited_by = (select claim from conveyor.jobs where id = job));
end $$;

-- Whether the children of a step that a job's last attempt stopped for have finished.
create function conveyor.has_children_to_collect(job bigint) returns boolean language plpgsql stable as $$
begin
  return exists (
    select from conveyor.steps where (job_id, kind) = (job, 'children')
      and case when awaited_by = (select claim from conveyor.jobs where id = job) then conveyor.have_finished(job, child_ids) end);
end $$;

-- Adds a step's children, unless it has them already, and finishes the step if they have finished. The caller
-- has locked the job and checked its claim. `chunks` is null if the handler knows that they have been added.
create function conveyor.take_children_step(job bigint, its_claim bigint, step text, chunks text) returns void
language plpgsql as $$
declare
  added bigint[];
  children bigint[];
  ordered_name text;
begin
  -- A cancel would miss any new children, and those that it has reached must not count as the step's failures.
  if (select cancel_requested from conveyor.jobs where id = job) then
    return;
  end if;
  select child_ids into children from conveyor.steps where (job_id, kind, name) = (job, 'children', step);
  if not found then
    if chunks is null then
      return;
    end if;
    added := conveyor.insert_flows(chunks, job);
    select coalesce(array_agg(id order by id) filter (where parent_id = job), '{}'), min(name) filter (where ordered)
    into children, ordered_name from conveyor.jobs where id = any (added);
    if ordered_name is not null and exists (
      with recursive above (id, ordered) as (
        select job, false
        union
        select next.* from above, lateral (select parent_id, ordered from conveyor.jobs where id = above.id offset 0) next)
      select from above where ordered)
    then
      raise check_violation using message = format(
        'the job %s cannot be ordered, as a job above it in the flow is, and they could wait for each other for ever',
        to_json(ordered_name));
    end if;
    insert into conveyor.steps (job_id, kind, name, child_ids) values (job, 'children', step, children);
    update conveyor.jobs set on_child_failure = 'steps'
    where id = job and (children <> '{}' and on_child_failure is distinct from 'steps') is true;
  end if;
  if conveyor.have_finished(job, children) then
    update conveyor.steps set finished_at = statement_timestamp(), awaited_by = null, result = to_json(array(
      select child from unnest(children) child
      where not exists (select from conveyor.jobs where id = child and (state = 'completed') is true offset 0)))
    where (job_id, kind, name) = (job, 'children', step) and finished_at is null;
  else
    update conveyor.steps set awaited_by = its_claim where (job_id, kind, name) = (job, 'children', step) and finished_at is null;
  end if;
end $$;

-- The steps whose ChildFailed has failed this job. Its last error names them.
create function conveyor.uncaught_steps(job bigint) returns text[] language plpgsql stable as $$
begin
  return array(select jsonb_array_elements_text(errors -> -1 -> 'steps') from conveyor.jobs
               where id = job and (state = 'failed' and failure_cause = 'child') is true);
end $$;

-- The children of those steps that are still failed or cancelled.
create function conveyor.uncaught_children(job bigint) returns bigint[] language plpgsql stable as $$
begin
  return array(
    select child from conveyor.steps, unnest(child_ids) child
    where (job_id, kind) = (job, 'children') and name = any (conveyor.uncaught_steps(job))
      and exists (select from conveyor.jobs where id = child and (state in ('failed', 'cancelled')) is true offset 0));
end $$;

-- What a retry of the job restarts: those, and the cancelled children of steps that have yet to finish.
create function conveyor.children_to_restart(job bigint) returns bigint[] language plpgsql stable as $$
begin
  return conveyor.uncaught_children(job) || array(
    select child from conveyor.steps, unnest(child_ids) child
    where (job_id, kind) = (job, 'children') and finished_at is null
      and exists (select from conveyor.jobs where id = child and (state = 'cancelled') is true offset 0));
end $$;

-- Called by the trigger in job_triggers.sql. The check is for a child that was retried while the handler ran.
create function conveyor.reopen_steps(job conveyor.jobs) returns void language plpgsql as $$
begin
  update conveyor.steps set finished_at = null, result = null, awaited_by = job.claim
  where (job_id, kind) = (job.id, 'children') and job.errors -> -1 -> 'steps' ? name;
  perform conveyor.recheck_parent(job.id);
end $$;

-- For jobs whose steps are about to be deleted. Their children are cancelled, and then belong to no flow.
create function conveyor.disown_step_children(ids bigint[]) returns void language plpgsql as $$
declare
  children constant bigint[] := array(select unnest(child_ids) from conveyor.steps where job_id = any (ids) and kind = 'children');
begin
  if children <> '{}' then
    perform conveyor.cancel_jobs(children);
    update conveyor.jobs set parent_id = null where id = any (children);
  end if;
end $$;
