-- Canaries: the one deliberate exception to the barrier. A row here is a pass, which lets one
-- job get past one pause, once.

create table conveyor.canaries (
  job_id      bigint primary key,
  queue_name  text collate "C" not null,
  pause_queue text collate "C" not null,
  pause_name  text collate "C" not null,
  pause_hold  text collate "C" not null,
  pause_group text collate "C" not null default '__all__',
  group_name  text collate "C"  -- the job's own, when it was given the pass
);
create index canaries_by_pause on conveyor.canaries (pause_queue, pause_name, pause_hold, pause_group);
create index canaries_by_group on conveyor.canaries (queue_name, group_name);
comment on table conveyor.canaries is 'conveyor-pg: private; held jobs that may pass one pause';

-- Passes that have been used, until their pause ends. A pausable job does not give way to the pause that it passed.
create table conveyor.spent_canaries (
  job_id      bigint,
  pause_queue text collate "C",
  pause_name  text collate "C",
  pause_hold  text collate "C",
  pause_group text collate "C",
  primary key (pause_queue, pause_name, pause_hold, pause_group, job_id)
);
comment on table conveyor.spent_canaries is 'conveyor-pg: private; jobs that have passed a pause';

create function conveyor.spend_passes(ids bigint[]) returns void language plpgsql as $$
begin
  with spent as (
    delete from conveyor.canaries
    where ctid = any (array(select ctid from conveyor.canaries where job_id = any (ids) for update skip locked))
    returning job_id, pause_queue, pause_name, pause_hold, pause_group)
  insert into conveyor.spent_canaries select * from spent on conflict do nothing;
end $$;

-- Whether no pause but the given one holds a job of this name.
create function conveyor.is_held_only_by(queue text, name text, pause_queue text, pause_name text, pause_hold text)
returns boolean language sql stable
  return not exists (
    select from conveyor.pauses_covering(queue, name) p
    where (p.queue_name, p.job_name, p.hold) <> (pause_queue, pause_name, pause_hold));

-- Whether no pause but the pass's own holds its job. The caller gives the job's name and group as they are
-- now, since a debounce may have changed them.
create function conveyor.pass_frees(pass conveyor.canaries, name text, its_group text) returns boolean
language plpgsql stable as $$
begin
  return not exists (
    select from conveyor.pauses_holding(pass.queue_name, name, its_group) p
    where (p.queue_name, p.job_name, p.hold, p.group_name)
       <> (pass.pause_queue, pass.pause_name, pass.pause_hold, pass.pause_group));
end $$;

-- The first jobs that have no pass yet in each of a group's lanes, and its ordered head. The name may be '__all__'.
create function conveyor.front_of_group(queue text, wanted_name text, wanted_group text, most integer)
returns setof bigint language plpgsql stable as $$
begin
  return query
    with recursive lanes (name) as (
      select (case wanted_name when '__all__' then '' else wanted_name end) collate "C"
      union all
      select (select lane::text from conveyor.grouped_jobs
              where (queue_name, stage, group_name) = (queue, 'waiting', wanted_group) and lane > lanes.name
              order by lane limit 1)
      from lanes where wanted_name = '__all__' and name is not null)
    select near.id from lanes, lateral (
      select id from conveyor.grouped_jobs j
      where (queue_name, stage, group_name, lane) = (queue, 'waiting', wanted_group, lanes.name)
        and not exists (select from conveyor.canaries where job_id = j.id offset 0)
      order by rank, id limit most) near
    union all
    select id from conveyor.ordered_head(queue, wanted_group) where wanted_name in (name, '__all__');
end $$;

-- The first jobs of a name that have no pass yet, with and without a group. One group that is paused or
-- ordered may have all of those, so the unpaused groups whose turn is next add their first jobs too.
create function conveyor.front_of_name(queue text, wanted_name text, most integer)
returns setof bigint language plpgsql stable as $$
begin
  return query
    select near.id from generate_series(0, 1) has_group, lateral (
      select id from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and name = wanted_name
        and num_nonnulls(group_name) between has_group and has_group
        and not exists (select from conveyor.canaries where job_id = j.id offset 0)
      order by num_nonnulls(group_name), priority, id limit most) near
    union
    select conveyor.front_of_group(queue, wanted_name, group_name, 1) from (
      select group_name from (
        select group_name from conveyor.tickets where queue_name = queue and name >= wanted_name and name <= wanted_name
        order by name, priority, turn limit 10000) in_turn
      where not exists (select from conveyor.group_pauses_covering(queue, wanted_name, in_turn.group_name) offset 0)
      limit most) next_groups;
end $$;

-- Gives passes to waiting jobs near the head that could then start, and returns their ids. It prefers
-- those that have failed least, and takes the groups in turn, so that no bad job or group speaks for all.
-- `pause` is a row of either table of pauses, and the group is by default that pause's.
create function conveyor.issue_canaries(
  queue text, wanted_name text, count integer, pause anyelement, wanted_group text default null
) returns bigint[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
  its_group constant text := conveyor.group_of(pause);
  near bigint[];
  issued bigint[];
begin
  perform pg_advisory_xact_lock(conveyor.canary_lock_key(queue));
  wanted_group := coalesce(wanted_group, its_group);
  if wanted_group <> '__all__' then
    near := array(select conveyor.front_of_group(queue, name, wanted_group, count + 100)
                  from unnest(conveyor.stored_names(queue, wanted_name)) name);
  else
    near := array(select conveyor.front_of_name(queue, name, count + 100) from unnest(
      case wanted_name when '__all__' then array(select name from conveyor.waiting_heads(queue))
      else conveyor.stored_names(queue, wanted_name) end) name);
  end if;
  with passes as (
    insert into conveyor.canaries
    select (pass).* from unnest(near) near_id, lateral (
      select id, name, priority, attempt, group_name, ordered,
             (id, queue, pause.queue_name, pause.job_name, pause.hold, its_group, group_name)::conveyor.canaries as pass
      from conveyor.jobs where id = near_id and (state = 'waiting' and not conveyor.is_expired(state, expires_at)) is true offset 0) j
    where conveyor.pass_frees(pass, name, j.group_name)
      and (not ordered or id = (select head.id from conveyor.ordered_head(queue, j.group_name) head))
      and not exists (select from conveyor.canaries where job_id = j.id offset 0)
    order by attempt, priority, row_number() over (partition by group_name order by attempt, priority, id), id
    limit count
    on conflict do nothing returning job_id)
  select array_agg(job_id) into issued from passes;
  if issued is not null then
    perform conveyor.record('canary', queue, wanted_name,
      format('past hold %s: jobs %s', to_json(pause.hold), array_to_string(issued, ', ')),
      nullif(wanted_group, '__all__'));
  end if;
  return issued;
end $$;

create function conveyor.let_through(queue text, name text, wanted_group text, count integer, actor text)
returns setof bigint language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  -- A resume waits for these locks, and so sees the passes that it must remove.
  holding constant conveyor.paused_groups[] := array(
    select (p.*, '__all__')::conveyor.paused_groups from conveyor.pause_targets(queue, name), lateral (
      select * from conveyor.paused_job_names
      where (queue_name, job_name) = (wide_queue, wide_name)
        and (expires_at is null or expires_at > statement_timestamp())
      for key share) p
  ) || array(
    select p from conveyor.paused_groups p
    where group_name = wanted_group and (queue_name in (queue, '__all__') and conveyor.name_covers(job_name, queue, name)
                                         and (expires_at is null or expires_at > statement_timestamp())) is true
    for key share);
begin
  perform conveyor.check_one_queue(queue, name);
  if (count between 1 and 1000) is not true then
    raise check_violation using message = 'a canary is 1 to 1,000 jobs';
  elsif cardinality(holding) = 0 then
    raise check_violation using message = format(
      'no pause holds %s, so there is nothing to let through', conveyor.describe_target(queue, name, wanted_group));
  elsif conveyor.is_order_hold((holding[1]).paused_by, (holding[1]).hold) and cardinality(holding) = 1 then
    raise check_violation using message = format(
      'a canary would run ahead of the failed ordered %s, which holds this group: retry that job instead', (holding[1]).hold);
  elsif cardinality(holding) > 1 then
    raise check_violation using message = 'a canary gets past one pause only, and these jobs have several: ' || (
      select string_agg(format('%s under hold %s', conveyor.describe_target(p.queue_name, p.job_name, p.group_name),
                               to_json(p.hold)), '; ') from unnest(holding) p);
  end if;
  perform conveyor.act_as(actor, null);
  return query select unnest(conveyor.issue_canaries(queue, name, count, holding[1], wanted_group));
  perform conveyor.act_as(null, null);
end $$;

create function conveyor.canary(
  queue_name text, count integer, job_name text default '__all__', actor text default null
) returns setof bigint language sql security definer set search_path = pg_catalog, pg_temp as $$
  select conveyor.let_through(queue_name, job_name, '__all__', count, actor)
$$;

create function conveyor.group_canary(
  queue_name text, group_name text, count integer, job_name text default '__all__', actor text default null
) returns setof bigint language sql as $$
  select conveyor.let_through(queue_name, job_name, conveyor.check_one_group(group_name), count, actor)
$$;
revoke execute on function conveyor.let_through, conveyor.canary from public;
