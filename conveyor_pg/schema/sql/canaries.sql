-- Canaries: the one deliberate exception to the barrier. A row here is a pass, which lets one
-- job get past one pause, once.

create table conveyor.canaries (
  job_id      bigint primary key,
  queue_name  text collate "C" not null,
  pause_queue text collate "C" not null,
  pause_name  text collate "C" not null,
  pause_hold  text collate "C" not null,
  pause_group text collate "C" not null default '__all__',
  group_name  text collate "C"  -- the job's own
);
create index canaries_by_pause on conveyor.canaries (pause_queue, pause_name, pause_hold);
comment on table conveyor.canaries is 'conveyor-pg: private; held jobs that may pass one pause';

-- Whether no pause but the given one holds a job of this name.
create function conveyor.is_held_only_by(queue text, name text, pause_queue text, pause_name text, pause_hold text)
returns boolean language sql stable
  return not exists (
    select from conveyor.pauses_covering(queue, name) p
    where (p.queue_name, p.job_name, p.hold) <> (pause_queue, pause_name, pause_hold));

-- Gives passes to waiting jobs near the head, and returns their ids. It prefers those that have
-- failed least, so that one bad job does not speak for all.
create function conveyor.issue_canaries(queue text, wanted_name text, count integer, pause conveyor.paused_job_names)
returns bigint[] language plpgsql set enable_seqscan = off set enable_sort = off set jit = off as $$
declare
  issued bigint[];
begin
  perform pg_advisory_xact_lock(conveyor.canary_lock_key(queue));
  with passes as (
    insert into conveyor.canaries
    select near.id, queue, pause.queue_name, pause.job_name, pause.hold
    from unnest(case wanted_name when '__all__' then array(select name from conveyor.waiting_heads(queue))
                else array[wanted_name] end) head (name), lateral (
      select id, priority, attempt from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and name >= head.name and name <= head.name
        and not exists (select from conveyor.canaries where job_id = j.id offset 0)
      order by name, num_nonnulls(group_name), priority, id limit count + 100) near
    where conveyor.is_held_only_by(queue, head.name, pause.queue_name, pause.job_name, pause.hold)
    order by near.attempt, near.priority, near.id limit count
    on conflict do nothing returning job_id)
  select array_agg(job_id) into issued from passes;
  if issued is not null then
    perform conveyor.record('canary', queue, wanted_name,
      format('past hold %s: jobs %s', to_json(pause.hold), array_to_string(issued, ', ')));
  end if;
  return issued;
end $$;

create function conveyor.canary(
  queue_name text, count integer, job_name text default '__all__', actor text default null
) returns setof bigint language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  holding conveyor.paused_job_names[] := array(
    select locked.p from conveyor.covering_targets(canary.queue_name, canary.job_name), lateral (
      select p from conveyor.paused_job_names p
      where (p.queue_name, p.job_name) = (wide_queue, wide_name)
        and (expires_at is null or expires_at > statement_timestamp())
      for key share) locked);  -- A resume waits for this lock, and so sees the passes that it must remove.
begin
  perform conveyor.check_one_queue(queue_name, job_name);
  if (count between 1 and 1000) is not true then
    raise check_violation using message = 'a canary is 1 to 1,000 jobs';
  elsif cardinality(holding) = 0 then
    raise check_violation using message = format(
      'no pause holds %s, so there is nothing to let through', conveyor.describe_target(queue_name, job_name));
  elsif cardinality(holding) > 1 then
    raise check_violation using message = 'a canary gets past one pause only, and these jobs have several: ' || (
      select string_agg(format('%s under hold %s', conveyor.describe_target(p.queue_name, p.job_name),
                               to_json(p.hold)), '; ') from unnest(holding) p);
  end if;
  perform conveyor.act_as(actor, null);
  return query select unnest(conveyor.issue_canaries(queue_name, job_name, count, holding[1]));
  perform conveyor.act_as(null, null);
end $$;
revoke execute on function conveyor.canary from public;
