-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

-- A literal is checked against its domain for every row. This is checked once, when it is planned.
create function conveyor.constant_state(state text) returns conveyor.job_state language sql immutable
  return state;

create or replace function conveyor.delay_job() returns trigger language plpgsql as $$
begin
  new.state := case new.state when 'waiting' then 'delayed' else new.state end;
  return new;
end $$;

create trigger delay before insert on conveyor.jobs for each row
  when (new.run_at > statement_timestamp())
  execute function conveyor.delay_job();

-- A column's default could not tell an option that was left out from one that was given that value.
-- The Python API fills these columns itself, as a trigger would slow a bulk add.
create function conveyor.default_max_attempts() returns integer language sql immutable return 10;

create function conveyor.default_max_stalls() returns integer language sql immutable return 3;

create function conveyor.default_options() returns trigger language plpgsql as $$
begin
  new.has_default_attempts := new.max_attempts is null;
  new.has_default_stalls := new.max_stalls is null;
  new.max_attempts := coalesce(new.max_attempts, conveyor.default_max_attempts());
  new.max_stalls := coalesce(new.max_stalls, conveyor.default_max_stalls());
  new.min_revision := coalesce(new.min_revision, case when new.expires_at is not null then 2 end);
  return new;
end $$;

create trigger default_options before insert on conveyor.jobs for each row
  when (new.max_attempts is null or new.max_stalls is null or new.expires_at is not null and new.min_revision is null)
  execute function conveyor.default_options();
alter table conveyor.jobs enable always trigger default_options;

-- Held from the barrier to the commit by whoever adds to the history, so that its ids rise in commit
-- order. It comes before every barrier lock, so that two writers never wait for each other's.
create function conveyor.history_lock_key() returns bigint language sql immutable
  return hashtextextended('conveyor', 6);

-- Every claim holds it shared, and a change to a pause takes it exclusively as it commits.
create function conveyor.barrier_lock_key() returns bigint language sql immutable
  return hashtextextended('conveyor', 0);

-- The same for the pauses and limits of one queue's groups, so that those disturb no other queue.
create function conveyor.group_barrier_lock_key(queue text) returns bigint language sql immutable
  return hashtextextended('conveyor' || queue, 4);

-- Held by the one claim at a time that may count a group's jobs or delete its tickets. All groups share
-- 1,024 keys, so that large claims cannot fill the server's lock table.
create function conveyor.group_lock_key(queue text, group_name text) returns bigint language sql immutable
  return hashtextextended('conveyor', 5) # (hashtextextended(group_name, hashtext(queue)) & 1023);

-- Held by the one claim at a time that may count a queue's limits.
create function conveyor.admission_lock_key(queue text) returns bigint language sql immutable
  return hashtextextended('conveyor' || queue, 2);

-- Held while choosing a queue's canaries, so that two callers get different jobs.
create function conveyor.canary_lock_key(queue text) returns bigint language sql immutable
  return hashtextextended('conveyor' || queue, 3);

-- Held by the writer of one pause, so that two who make it at once do not collide.
create function conveyor.pause_lock_key(queue text, name text, hold text, group_name text default '__all__')
returns bigint language sql stable
  return hashtextextended(concat(jsonb_build_array('conveyor', queue, name, hold), nullif(group_name, '__all__')), 0);

-- Held by a starting worker while it records its aliases, so that another does not forget them meanwhile.
create function conveyor.alias_lock_key() returns bigint language sql immutable
  return hashtextextended('conveyor', 11);

-- Held by whoever moves a queue's mark.
create function conveyor.statistics_lock_key(queue text) returns bigint language sql immutable
  return hashtextextended('conveyor' || queue, 12);

-- Place 0 is shared by every listener that has a worker of this kind with room. Places 1 and 2 are the
-- seats of those that keep watch for the rest. See wakeups.sql.
create function conveyor.watch_lock_key(kind text, place integer) returns bigint language sql immutable
  return hashtextextended('conveyor' || kind, 20 + place);

-- A queue's sleep lock has two keys: this, and the hash of the queue's name. See wakeups.sql.
create function conveyor.sleep_lock_class() returns integer language sql immutable
  return hashtext('conveyor');

-- Notifies a queue's workers if one is asleep, and returns whether it did.
create or replace function conveyor.wake(queue text) returns boolean language plpgsql as $$
begin
  -- PREPARE TRANSACTION refuses a transaction that has notified.
  if current_setting('conveyor_pg.notify', true) = 'off'
     or pg_try_advisory_xact_lock_shared(conveyor.sleep_lock_class(), hashtext(queue)) then
    return false;
  end if;
  perform pg_notify('conveyor', 'jobs:' || queue);
  return true;
end $$;

create function conveyor.remember_queue(queue text) returns boolean language plpgsql as $$
begin
  return set_config('conveyor_pg.woke', 'conveyor' || queue, true) <> '';
end $$;

-- The WHEN clause remembers the last queue of this transaction, so a bulk insert fires it once. The server
-- parses every WHEN clause again for each statement, so all of ours are as short as they can be.
create constraint trigger wake_on_insert after insert on conveyor.jobs
  deferrable initially deferred for each row
  when (current_setting('conveyor_pg.woke', true) is distinct from 'conveyor' || new.queue_name
        and conveyor.remember_queue(new.queue_name))
  execute function conveyor.wake_workers();

-- Called for a worker that is about to sleep, on a connection with a session of its own. Returns true
-- if this session now holds the lock, and false if another does, which serves as well. Returns null
-- if a producer is committing, and must then be called again.
create or replace function conveyor.take_sleep_lock(queue text) returns boolean language plpgsql as $$
begin
  return case
    when pg_try_advisory_lock(conveyor.sleep_lock_class(), hashtext(queue)) then true
    when not pg_try_advisory_xact_lock_shared(conveyor.sleep_lock_class(), hashtext(queue)) then false
  end;
end $$;

-- Lets go of the lock, and tells the other sleeping workers that one of them must take it.
create or replace function conveyor.hand_over_sleep_lock(queue text) returns void language plpgsql as $$
begin
  perform pg_advisory_unlock(conveyor.sleep_lock_class(), hashtext(queue));
  perform pg_notify('conveyor', 'handover:' || queue);
end $$;

-- Returns the seat that this session now has, if any.
create function conveyor.join_watch(kind text, is_new boolean) returns integer language plpgsql as $$
begin
  if is_new then
    perform pg_advisory_lock_shared(conveyor.watch_lock_key(kind, 0));
  end if;
  return case when pg_try_advisory_lock(conveyor.watch_lock_key(kind, 1)) then 1
              when pg_try_advisory_lock(conveyor.watch_lock_key(kind, 2)) then 2 end;
end $$;

-- Calls up to `calls` reserves, each on its own channel. They are drawn by lot, as one may be frozen.
create function conveyor.leave_watch(kind text, has_joined boolean, seat integer, calls integer) returns void
language plpgsql as $$
declare
  everyone constant bigint := conveyor.watch_lock_key(kind, 0);
begin
  perform pg_advisory_unlock_shared(everyone) where has_joined;
  perform pg_advisory_unlock(conveyor.watch_lock_key(kind, seat)) where seat is not null;
  -- Reading pg_locks is slow, and there is no need if nobody else has the lock.
  if calls = 0 then
    return;
  elsif pg_try_advisory_xact_lock(everyone) then
    return;
  end if;
  perform pg_notify('conveyor_pg_reserve_' || pid, 'call:' || kind) from (
    select pid from pg_locks
    where locktype = 'advisory' and objsubid = 1
      and database = (select oid from pg_database where datname = current_database())
      and (classid::bigint << 32 | objid::bigint)
          in (everyone, conveyor.watch_lock_key(kind, 1), conveyor.watch_lock_key(kind, 2))
    group by pid having count(*) = 1 order by random() limit calls) reserves;
end $$;

-- That index's keys, by name. A job's `stage` is its state, except that a group's unfinished ordered jobs
-- share one stage, in which the one that is running comes first and the rest follow by id. The waiting
-- jobs of a group are sorted into lanes, one for each name. The plus sign keeps the planner from
-- reading a lane through the primary key.
create view conveyor.grouped_jobs as
  select queue_name,
         case when ordered and state not in ('completed', 'failed', 'cancelled') then 'ordered' else state end as stage,
         group_name,
         case when state = 'waiting' and not ordered then name else '' end as lane,
         case when not ordered then priority when state = 'active' then 0 else 1 end as rank,
         +id as id, ctid as location, name, state, priority, ordered, created_at, run_at, worker_id, expires_at
  from conveyor.jobs where group_name is not null;

-- The one ordered job of a group that is running, or else the next that must.
create function conveyor.ordered_head(queue text, wanted text) returns setof conveyor.grouped_jobs
language sql stable as $$
  select * from conveyor.grouped_jobs where (queue_name, stage, group_name) = (queue, 'ordered', wanted)
  order by lane, rank, id limit 1
$$;

create function conveyor.count_running(queue text, wanted text) returns table (running bigint) language sql stable as $$
  select (select count(*) from conveyor.grouped_jobs where (queue_name, stage, group_name) = (queue, 'active', wanted))
       + (select count(*) from conveyor.ordered_head(queue, wanted) where state = 'active')
$$;

-- A group's tickets of one priority, from a place in the line. The index has a hash, which is quick to compare.
create function conveyor.tickets_of(queue text, wanted text, level integer, since float8)
returns table (location tid, name text, ordered boolean, first_id bigint, turn float8, stride integer)
language sql stable as $$
  select ctid, name, ordered, first_id, turn, stride from conveyor.tickets
  where hashtextextended(queue_name || group_name, priority) = hashtextextended(queue || wanted, level) and turn >= since
    and ((queue_name, group_name, priority) = (queue, wanted, level)) is true
$$;

-- A group's first check at or after a time. The group is written as a range, so that no other index fits.
create function conveyor.first_check(queue text, wanted text, since timestamptz) returns table (due_at timestamptz)
language sql stable as $$
  select due_at from conveyor.group_checks
  where group_name >= wanted and group_name <= wanted and queue_name = queue and due_at >= since
  order by group_name, queue_name, due_at limit 1
$$;

-- The first job of each lane of a group: its ordered head, and the best of each name among the rest.
create function conveyor.lanes_of(queue text, wanted text)
returns table (name text, priority integer, ordered boolean, first_id bigint) language sql stable as $$
  select name, priority, true, id from conveyor.ordered_head(queue, wanted) where state = 'waiting'
  union all
  (with recursive lanes as (
    (select lane, rank, id from conveyor.grouped_jobs
     where (queue_name, stage, group_name) = (queue, 'waiting', wanted) order by lane, rank, id limit 1)
    union all
    select following.* from lanes, lateral (
      select lane, rank, id from conveyor.grouped_jobs j
      where (queue_name, stage, group_name) = (queue, 'waiting', wanted) and j.lane > lanes.lane
      order by lane, rank, id limit 1) following)
  select lane, rank, false, id from lanes)
$$;

-- Asks for a look at one group, or with '__all__' at each that a limit may be keeping back. A queue of
-- '__all__' means every queue. One statement asks for each group only once.
create function conveyor.recheck_groups(queue text, wanted text) returns void language plpgsql
set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  if queue = '__all__' then
    perform conveyor.recheck_groups(known, wanted) from conveyor.known_queues() known;
    return;
  elsif wanted = '__all__' then
    insert into conveyor.group_checks (queue_name, group_name)
    select queue, group_name from conveyor.jobs where state = 'active' and queue_name = queue and (group_name is not null) is true
    union
    (select queue, group_name from conveyor.group_checks where queue_name = queue and due_at > statement_timestamp()
     order by due_at offset 0);
  else
    insert into conveyor.group_checks (queue_name, group_name)
    select queue, wanted where (select due_at from conveyor.first_check(queue, wanted, statement_timestamp()))
                               is distinct from statement_timestamp();
  end if;
  if found then
    perform conveyor.wake(queue);
  end if;
end $$;

-- For groups that time alone will free. The caller holds their locks, so a check that is still to come
-- cannot be used up before it commits.
create function conveyor.recheck_groups_at(queue text, groups text[], times timestamptz[]) returns void
language plpgsql as $$
begin
  insert into conveyor.group_checks (queue_name, group_name, due_at)
  select queue, wanted, min(due) from unnest(groups, times) given (wanted, due)
  where ((select due_at from conveyor.first_check(queue, wanted, statement_timestamp() + '1 microsecond'))
         <= due + '5 ms') is not true
  group by wanted;
end $$;

-- Appends a ticket for each lane of these groups, and returns whether there were any.
--
-- Suppose that a job is added just after this has looked, and that another claim, for which the group is
-- still full, deletes its ticket. The job would be stranded. The group's lock rules that out, and a
-- group whose lock is taken gets a check instead.
create function conveyor.issue_tickets(queue text, groups text[]) returns boolean language plpgsql as $$
declare
  busy constant text[] := array(
    select wanted from unnest(groups) wanted where not pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, wanted)));
begin
  if busy <> '{}' then
    insert into conveyor.group_checks (queue_name, group_name) select queue, unnest(busy);
    perform conveyor.wake(queue);
  end if;
  insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
  select queue, wanted, lanes.* from unnest(groups) wanted, conveyor.lanes_of(queue, wanted) lanes
  where wanted not in (select unnest(busy));
  return found;
end $$;

-- Turns a batch of the checks that are due into tickets, and returns whether it made any.
create function conveyor.run_group_checks(queue text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  groups text[];
begin
  with taken as (
    delete from conveyor.group_checks where ctid = any (array(
      select ctid from conveyor.group_checks where queue_name = queue and due_at <= statement_timestamp()
      order by due_at limit 500 for update skip locked))
    returning group_name)
  select array(select distinct group_name from taken) into groups;
  return conveyor.issue_tickets(queue, groups);
end $$;
revoke execute on function conveyor.run_group_checks(text) from public;
comment on function conveyor.run_group_checks(text) is 'conveyor-pg: private';

-- For jobs that have just completed, which fire no trigger: lets their groups go on, if they were
-- ordered or under a limit. The barrier keeps a limit from being set between this look and the commit.
-- Without it, every group is taken to have a limit. A call that `has_resumed` a group must not take it, as
-- two that did would deadlock when they crossed it at commit.
create function conveyor.release_groups(queue text, ids bigint[], has_resumed boolean) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  is_unsure constant boolean := case
    when has_resumed then true else not pg_try_advisory_xact_lock_shared(conveyor.group_barrier_lock_key(queue)) end;
  groups text[];
  others text[];
begin
  select coalesce(array_agg(group_name) filter (where ordered or is_unsure), '{}'),
         array_agg(group_name) filter (where not (ordered or is_unsure)
                                       and exists (select from conveyor.group_limits where queue_name = queue))
  into groups, others from conveyor.jobs where id = any (ids) and (group_name is not null) is true;
  if others is not null and conveyor.may_be_limited(queue, others) then
    groups := groups || array(
      select wanted from unnest(others) wanted, conveyor.limit_of_group(queue, wanted) where concurrency is not null);
  end if;
  return case when groups = '{}' then false else conveyor.issue_tickets(queue, array(select distinct unnest(groups))) end;
end $$;
revoke execute on function conveyor.release_groups(text,bigint[],boolean) from public;
comment on function conveyor.release_groups(text,bigint[],boolean) is 'conveyor-pg: private';

-- The name that a job is stored under, and each name that it is an alias of.
create function conveyor.pausable_names(queue text, stored text) returns text[] language plpgsql stable
set enable_seqscan = off set jit = off as $$
begin
  return stored || array(select job_name from conveyor.job_aliases where (queue_name, alias) = (queue, stored));
end $$;

-- The reverse: a name, and each of its aliases.
create function conveyor.stored_names(queue text, wanted text) returns text[] language plpgsql stable
set enable_seqscan = off set jit = off as $$
begin
  return wanted || array(select alias from conveyor.job_aliases where queue_name = queue and job_name = wanted);
end $$;

-- Whether a pause that gives `paused` as its job name applies to the jobs stored under a name.
create function conveyor.name_covers(paused text, queue text, stored text) returns boolean language sql stable
  return paused in (stored, '__all__') or paused = any (conveyor.pausable_names(queue, stored));

-- The one rule for which pause holds which job: it is one on any of these targets. Limits and ramps
-- cover jobs in the same way. Callers look each target up, with OFFSET 0 to keep it so, as PostgreSQL 15
-- may read a whole queue's rows for an IN list.
create function conveyor.covering_targets(queue text, name text) returns table (wide_queue text, wide_name text)
language sql immutable as $$
  select * from (values (nullif(queue, '__all__')), ('__all__')) q, (values (nullif(name, '__all__')), ('__all__')) n
$$;

-- Whether two targets, either of which may say '__all__', have any job in common.
-- With the second as constants, it becomes a lookup of the first.
create function conveyor.intersects(queue text, name text, other_queue text, other_name text) returns boolean
language sql immutable
  return (other_queue = '__all__' or queue collate "C" in (other_queue, '__all__'))
     and (other_name = '__all__' or name collate "C" in (other_name, '__all__'));

-- The targets of a pause are wider in one way: they include any name that the job's is an alias of.
create function conveyor.pause_targets(queue text, name text) returns table (wide_queue text, wide_name text)
language sql stable as $$
  select * from conveyor.covering_targets(queue, name)
  union all
  select q.*, job_name collate "default" from conveyor.job_aliases, (values (queue), ('__all__')) q
  where (queue_name, alias) = (queue, name)
$$;

create function conveyor.pauses_covering(queue text, name text) returns setof conveyor.active_pauses
language sql stable as $$
  select p.* from conveyor.pause_targets(queue, name), lateral (
    select * from conveyor.active_pauses where (queue_name, job_name) = (wide_queue, wide_name) offset 0) p
$$;

-- Whether a pause holds a name. It is asked of name after name, so it must never read every pause.
create function conveyor.is_held(queue text, name text) returns boolean language plpgsql stable
set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return exists (select from conveyor.pauses_covering(queue, name));
end $$;

-- The names that are paused in a queue, with their aliases. '__all__' is among them if the whole queue is.
create function conveyor.held_names(queue text) returns setof text language sql stable as $$
  select job_name from conveyor.active_pauses where queue_name in (queue, '__all__')
  union all
  select alias from conveyor.job_aliases a where a.queue_name = queue and exists (
    select from conveyor.active_pauses p where p.queue_name in (queue, '__all__') and p.job_name = a.job_name offset 0)
$$;

-- The group of a row of either table of pauses, or '__all__' if it is not a group's.
create function conveyor.group_of(pause anyelement) returns text language sql stable as $$
  select coalesce(to_jsonb(pause) ->> 'group_name', '__all__')
$$;

-- Names in messages are JSON strings, so that they cannot carry terminal escapes.
create function conveyor.describe_target(queue text, job_name text, group_name text default '__all__') returns text
language sql stable
  return concat(case job_name when '__all__' then 'every job' else to_json(job_name)::text end,
                ' of group ' || to_json(nullif(group_name, '__all__'))::text, ' in ',
                case queue when '__all__' then 'every queue' else 'queue ' || to_json(queue)::text end);

-- A pause that matches nothing is the worst failure, so refuse what no job can be called.
create or replace function conveyor.check_pause_name(field text, given text) returns void language plpgsql as $$
declare
  trimmed text := btrim(given, E' \t\r\n\xc2\xa0');
begin
  if given <> '__all__' or given is null then
    perform coalesce(given, '')::conveyor.label;
  end if;
exception when check_violation then
  raise check_violation using message = concat(field, ' ', coalesce(to_json(left(given, 60))::text, 'NULL'),
    case when octet_length(given) > 255 then ' is longer than 255 bytes'
         when trimmed <> given and trimmed <> '' then ' has stray spaces: write ' || to_json(trimmed)::text
         when field = 'hold' then ' is not a name: leave it out for the hold "default"'
         when field = 'group_name' then ' is not the name of a group'
         else ' matches nothing: write "__all__" to mean all of them' end);
end $$;

create function conveyor.check_one_group(given text) returns text language plpgsql as $$
begin
  if given = '__all__' then
    raise check_violation using message = 'group_name cannot be "__all__": this applies to one group. '
      'For every group, pause the queue or the job name, in paused_job_names';
  end if;
  perform conveyor.check_pause_name('group_name', given);
  return given;
end $$;

-- Counts one more of something, and returns how many this transaction has had.
create function conveyor.count_in_transaction(what text) returns integer language sql
  return set_config('conveyor_pg.' || what,
    (coalesce(nullif(current_setting('conveyor_pg.' || what, true), ''), '0')::integer + 1)::text, true)::integer;

-- When two pauses that are merged end. Pausing again never shortens a pause.
create function conveyor.later_end(one timestamptz, other timestamptz) returns timestamptz
language sql immutable strict
  return greatest(one, other);

create or replace function conveyor.prepare_pause() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  its_group text := '__all__';
  ends_at timestamptz;
begin
  perform conveyor.check_pause_name('queue_name', new.queue_name),
          conveyor.check_pause_name('job_name', new.job_name),
          conveyor.check_pause_name('hold', new.hold);
  if tg_table_name = 'paused_groups' then
    its_group := conveyor.check_one_group(new.group_name);
  end if;
  new.paused_by := coalesce(new.paused_by, conveyor.actor());

  if new.expires_at < statement_timestamp() and new.expires_at is distinct from old.expires_at then
    if tg_op = 'INSERT' then
      raise warning 'expires_at is in the past, so this pause of % holds nothing',
        conveyor.describe_target(new.queue_name, new.job_name, its_group);
    end if;
    new.expires_at := statement_timestamp();  -- the history shows when it really ended
  end if;
  if tg_op = 'UPDATE' and (new.queue_name, new.job_name, new.hold, its_group)
                        = (old.queue_name, old.job_name, old.hold, conveyor.group_of(old)) then
    return new;
  end if;

  -- A lock for each of 100,000 groups would fill the server's lock table. Past the first 200, two
  -- transactions that make the same pause at once meet in the primary key instead.
  if its_group = '__all__' or conveyor.count_in_transaction('group_pauses') <= 200 then
    perform pg_advisory_xact_lock(conveyor.pause_lock_key(new.queue_name, new.job_name, new.hold, its_group));
  end if;
  -- A pause of the same key is removed if it has expired, and otherwise an INSERT merges with it.
  if its_group = '__all__' then
    perform conveyor.warn_if_unknown('pause', new.queue_name, new.job_name);
    delete from conveyor.paused_job_names
    where (queue_name, job_name, hold) = (new.queue_name, new.job_name, new.hold)
      and (expires_at <= clock_timestamp()) is true;
    update conveyor.paused_job_names
    set reason = coalesce(new.reason, reason), expires_at = conveyor.later_end(expires_at, new.expires_at)
    where (queue_name, job_name, hold) = (new.queue_name, new.job_name, new.hold) and tg_op = 'INSERT'
    returning expires_at into ends_at;
  else
    if new.hold not in ('handler', 'breaker') then  -- A machine names the group of a job that it ran.
      perform conveyor.warn_if_unknown_group('pause', new.queue_name, new.job_name, its_group);
    end if;
    delete from conveyor.paused_groups
    where (group_name, queue_name, job_name, hold) = (its_group, new.queue_name, new.job_name, new.hold)
      and (expires_at <= clock_timestamp()) is true;
    update conveyor.paused_groups
    set reason = coalesce(new.reason, reason), expires_at = conveyor.later_end(expires_at, new.expires_at)
    where (group_name, queue_name, job_name, hold) = (its_group, new.queue_name, new.job_name, new.hold)
      and tg_op = 'INSERT'
    returning expires_at into ends_at;
  end if;
  if not found then
    return new;
  end if;
  raise notice '% was already paused under hold %: merged, and it lasts until %',
    conveyor.describe_target(new.queue_name, new.job_name, its_group), to_json(new.hold),
    coalesce(ends_at::text, 'it is resumed');
  return null;
end $$;
revoke execute on function conveyor.prepare_pause() from public;
comment on function conveyor.prepare_pause() is 'conveyor-pg: private';

-- Under session_replication_role = replica, a row may come from another database, which has checked
-- it and has its history. These two tell such copies from what a person does under that setting.
-- A subscription applies changes with no query, and a restore gives a pause its old paused_at.
create function conveyor.is_replicating() returns boolean language sql stable
  return current_setting('session_replication_role') = 'replica' and current_query() is null;

create function conveyor.is_copy(paused_at timestamptz) returns boolean language sql stable
  return current_setting('session_replication_role') = 'replica'
     and (current_query() is null or paused_at <> statement_timestamp());

create trigger prepare before insert on conveyor.paused_job_names
  for each row when (not conveyor.is_copy(new.paused_at)) execute function conveyor.prepare_pause();
alter table conveyor.paused_job_names enable always trigger prepare;

create trigger prepare_change before update on conveyor.paused_job_names
  for each row when (not conveyor.is_replicating()) execute function conveyor.prepare_pause();
alter table conveyor.paused_job_names enable always trigger prepare_change;

-- The pauses of its group that hold a job. It is one probe, as a group has few pauses.
create function conveyor.group_pauses_covering(queue text, name text, wanted text) returns setof conveyor.paused_groups
language sql stable as $$
  select * from conveyor.paused_groups
  where group_name = wanted and (queue_name in (queue, '__all__') and conveyor.name_covers(job_name, queue, name)
                                 and (expires_at is null or expires_at > statement_timestamp())) is true
$$;

-- Every pause that holds a job, whose group may be null. Those of names and queues have the group '__all__'.
create function conveyor.pauses_holding(queue text, name text, wanted text) returns setof conveyor.paused_groups
language sql stable as $$
  select *, '__all__' collate "C" from conveyor.pauses_covering(queue, name)
  union all
  select * from conveyor.group_pauses_covering(queue, name, wanted)
$$;

-- The pauses of one group, or else those of the groups that follow `after` by name: `most` of them, and
-- the rest of the last group's. The queue may be '__all__'.
create function conveyor.list_group_pauses(queue text, wanted text, after text, most integer)
returns setof conveyor.paused_groups language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
  if wanted <> '__all__' then
    return query select * from conveyor.paused_groups
      where group_name = wanted and (conveyor.intersects(queue_name, job_name, queue, '__all__')
                                     and (expires_at is null or expires_at > statement_timestamp())) is true;
  elsif queue = '__all__' then
    return query select * from conveyor.paused_groups
      where group_name > after and (expires_at is null or expires_at > statement_timestamp()) is true
      order by group_name fetch first most rows with ties;
  else
    return query select p.* from unnest(array[queue, '__all__']) q, lateral (
      select * from conveyor.paused_groups
      where array[queue_name, group_name] > array[q, after] and array[queue_name, group_name] < array[q || E'\x01']
        and (expires_at is null or expires_at > statement_timestamp()) is true
      order by array[queue_name, group_name] fetch first most rows with ties) p
    order by group_name fetch first most rows with ties;
  end if;
end $$;

-- Whether a pause is the hold that a failed ordered job puts on its group. A claim may insert one, so
-- that insert takes no lock and makes no entry in the history.
create function conveyor.is_order_hold(paused_by text, hold text) returns boolean language sql immutable
  return coalesce(paused_by = 'order' and hold ~ '^job [0-9]+$', false);

create trigger prepare before insert on conveyor.paused_groups
  for each row when (not conveyor.is_copy(new.paused_at) and not conveyor.is_order_hold(new.paused_by, new.hold))
  execute function conveyor.prepare_pause();
alter table conveyor.paused_groups enable always trigger prepare;

create trigger prepare_change before update on conveyor.paused_groups
  for each row when (not conveyor.is_replicating()) execute function conveyor.prepare_pause();
alter table conveyor.paused_groups enable always trigger prepare_change;

-- Locks a pause for writing, or returns false at once. A worker must not wait behind a console.
create function conveyor.try_lock_pause(queue text, name text, wanted_hold text, wanted_group text default '__all__')
returns boolean language plpgsql as $$
begin
  if not pg_try_advisory_xact_lock(conveyor.pause_lock_key(queue, name, wanted_hold, wanted_group)) then
    return false;
  elsif wanted_group = '__all__' then
    perform from conveyor.paused_job_names where (queue_name, job_name, hold) = (queue, name, wanted_hold)
    for update skip locked;
    return found or not exists (
      select from conveyor.paused_job_names where (queue_name, job_name, hold) = (queue, name, wanted_hold));
  end if;
  perform from conveyor.paused_groups
  where (group_name, queue_name, job_name, hold) = (wanted_group, queue, name, wanted_hold) for update skip locked;
  return found or not exists (
    select from conveyor.paused_groups
    where (group_name, queue_name, job_name, hold) = (wanted_group, queue, name, wanted_hold));
end $$;

create function conveyor.add_pause(
  queue text, name text, wanted_group text, why text, ends_at timestamptz, wanted_hold text, actor text
) returns setof conveyor.paused_groups language plpgsql set lock_timeout = '5s'
set enable_seqscan = off set jit = off as $$
begin
  if ends_at <= statement_timestamp() then
    raise check_violation using message = format(
      'the pause would end at %s, which has passed: it is now %s', ends_at, statement_timestamp());
  end if;
  perform conveyor.act_as(actor, null);
  -- ON CONFLICT makes a race at REPEATABLE READ a serialization failure, which clients retry.
  if wanted_group = '__all__' then
    insert into conveyor.paused_job_names (queue_name, job_name, hold, reason, expires_at)
    values (queue, name, wanted_hold, why, ends_at) on conflict do nothing;
    return query select *, wanted_group from conveyor.paused_job_names
      where (queue_name, job_name, hold) = (queue, name, wanted_hold);
  else
    insert into conveyor.paused_groups as p (group_name, queue_name, job_name, hold, reason, expires_at)
    values (wanted_group, queue, name, wanted_hold, why, ends_at)
    on conflict on constraint paused_groups_pkey do update  -- It has raced with a load that took no lock.
    set reason = coalesce(why, p.reason), expires_at = conveyor.later_end(p.expires_at, ends_at);
    return query select * from conveyor.paused_groups
      where (group_name, queue_name, job_name, hold) = (wanted_group, queue, name, wanted_hold);
  end if;
  perform conveyor.act_as(null, null);
exception when lock_not_available then
  raise lock_not_available using message = format(
    'nothing was paused: an open transaction is changing the pause of %s under hold %s. '
    'End that transaction, or pause under another hold',
    conveyor.describe_target(queue, name, wanted_group), to_json(wanted_hold));
end $$;

-- Returns the pauses that it lifted. The default hold also stands for those of a group's failed ordered
-- jobs, but only if it lifts nothing else. So ending another pause never skips such a job unseen.
create function conveyor.lift_pauses(
  queue text, name text, wanted_group text, why text, wanted_hold text, force boolean, actor text, ramp interval
) returns setof conveyor.paused_groups language plpgsql set lock_timeout = '5s'
set enable_seqscan = off set jit = off as $$
begin
  perform conveyor.check_pause_name('queue_name', queue), conveyor.check_pause_name('job_name', name);
  perform conveyor.act_as(actor, why);
  if wanted_group = '__all__' then
    return query
      with lifted as (
        delete from conveyor.paused_job_names
        where (queue_name, job_name) = (queue, name) and (force or hold = wanted_hold) returning *)
      select *, wanted_group from lifted where expires_at is null or expires_at > statement_timestamp();
  else
    return query
      with lifted as (
        delete from conveyor.paused_groups
        where (group_name, queue_name, job_name) = (wanted_group, queue, name) and (force or hold = wanted_hold)
        returning *)
      select * from lifted where expires_at is null or expires_at > statement_timestamp();
    if not found and wanted_hold = 'default' then
      return query
        delete from conveyor.paused_groups
        where (group_name, queue_name, job_name) = (wanted_group, queue, name)
          and conveyor.is_order_hold(paused_by, hold)
        returning *;
    end if;
  end if;
  if found and ramp is not null then
    perform conveyor.start_ramp(queue, name, ramp, wanted_group);
  end if;
  perform conveyor.act_as(null, null);
exception when lock_not_available then
  raise lock_not_available using message = format(
    'nothing was resumed: an open transaction is changing the pause of %s. End that transaction first',
    conveyor.describe_target(queue, name, wanted_group));
end $$;

-- It is volatile, so it sees what the calling statement has just lifted.
create function conveyor.has_any_pause() returns boolean language plpgsql
set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return (select min(queue_name) from conveyor.paused_job_names) is not null
      or (select min(group_name) from conveyor.paused_groups) is not null;
end $$;

create or replace function conveyor.pause(
  queue_name text, job_name text default '__all__', reason text default null,
  expires_at timestamptz default null, hold text default 'default', actor text default null
) returns setof conveyor.paused_job_names language sql as $$
  select p.queue_name, p.job_name, p.hold, p.reason, p.paused_by, p.paused_at, p.expires_at
  from conveyor.add_pause(queue_name, job_name, '__all__', reason, expires_at, hold, actor) p
$$;

create or replace function conveyor.resume(
  queue_name text, job_name text default '__all__', reason text default null,
  hold text default 'default', force boolean default false, actor text default null,
  ramp interval default null
) returns setof conveyor.paused_job_names language sql as $$
  select p.queue_name, p.job_name, p.hold, p.reason, p.paused_by, p.paused_at, p.expires_at
  from conveyor.lift_pauses(queue_name, job_name, '__all__', reason, hold, force, actor, ramp) p
$$;

create function conveyor.pause_group(
  queue_name text, group_name text, job_name text default '__all__', reason text default null,
  expires_at timestamptz default null, hold text default 'default', actor text default null
) returns setof conveyor.paused_groups language sql as $$
  select * from conveyor.add_pause(
    queue_name, job_name, conveyor.check_one_group(group_name), reason, expires_at, hold, actor)
$$;

create function conveyor.resume_group(
  queue_name text, group_name text, job_name text default '__all__', reason text default null,
  hold text default 'default', force boolean default false, actor text default null,
  ramp interval default null
) returns setof conveyor.paused_groups language sql as $$
  select * from conveyor.lift_pauses(
    queue_name, job_name, conveyor.check_one_group(group_name), reason, hold, force, actor, ramp)
$$;

-- An expired row already holds nothing. Removing it records the expiry and wakes the workers. Returns
-- whether to call again at once.
create or replace function conveyor.remove_expired_pauses() returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set enable_sort = off set jit = off as $$
declare
  of_groups integer;
begin
  perform set_config('lock_timeout', '2s', true);  -- lasts through the barrier at commit
  delete from conveyor.paused_job_names where ctid = any (array(
    select ctid from conveyor.paused_job_names where expires_at <= statement_timestamp()
    order by expires_at limit 500 for update skip locked));
  if found then  -- With those of groups in the same commit, every queue would wait for them all.
    return true;
  end if;
  delete from conveyor.paused_groups where ctid = any (array(
    select ctid from conveyor.paused_groups where expires_at <= statement_timestamp()
    order by expires_at limit 100 for update skip locked));
  get diagnostics of_groups = row_count;
  return of_groups = 100;
end $$;
comment on function conveyor.remove_expired_pauses() is 'conveyor-pg: anyone may run it';

-- Every listener looks again at this time, so groups are left out. A claim times its own look at those.
create function conveyor.next_pause_expiry() returns timestamptz language plpgsql
set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return (select expires_at from conveyor.active_pauses where expires_at > statement_timestamp()
          order by expires_at limit 1);
end $$;

-- `ended` is a row of either table of pauses.
create function conveyor.record_pause_end(ended anyelement) returns void language plpgsql as $$
declare
  its_group constant text := conveyor.group_of(ended);
begin
  delete from conveyor.canaries where (pause_queue, pause_name, pause_hold, pause_group)
                                    = (ended.queue_name, ended.job_name, ended.hold, its_group);
  delete from conveyor.spent_canaries where (pause_queue, pause_name, pause_hold, pause_group)
                                          = (ended.queue_name, ended.job_name, ended.hold, its_group);
  insert into conveyor.pause_history
    (action, happened_at, actor, reason, queue_name, job_name, hold, expires_at, group_name)
  select case when expired then 'expired' else 'resumed' end,
         case when expired then ended.expires_at end,
         -- The hold of an ordered job also ends by itself, in a trigger on that job.
         case when expired or conveyor.is_order_hold(ended.paused_by, ended.hold) and pg_trigger_depth() > 1
              then ended.paused_by else conveyor.actor() end,
         -- Whoever resumes must not seem to have given the pause's reason. An ordered job's hold has no other entry.
         coalesce(case when not expired then nullif(current_setting('conveyor_pg.reason', true), '') end,
                  case when expired or conveyor.is_order_hold(ended.paused_by, ended.hold) then ended.reason end),
         ended.queue_name, ended.job_name, ended.hold, ended.expires_at, nullif(its_group, '__all__')
  from coalesce(ended.expires_at <= clock_timestamp(), false) expired;
end $$;

create or replace function conveyor.record_pause_change() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  is_same_pause boolean;
begin
  if tg_op = 'TRUNCATE' and tg_table_name = 'paused_groups' then
    perform conveyor.record_pause_end(p) from conveyor.paused_groups p;
    return null;
  elsif tg_op = 'TRUNCATE' then
    perform conveyor.record_pause_end(p) from conveyor.paused_job_names p;
    return null;
  elsif tg_op = 'UPDATE' and new is not distinct from old then
    return null;
  end if;

  -- An UPDATE that moves a pause, or revives an expired one, ends one pause and starts another.
  is_same_pause := tg_op = 'UPDATE'
    and (new.queue_name, new.job_name, new.hold, conveyor.group_of(new))
      = (old.queue_name, old.job_name, old.hold, conveyor.group_of(old))
    and (old.expires_at is null or old.expires_at > clock_timestamp()
         or new.expires_at is not distinct from old.expires_at);
  if tg_op <> 'INSERT' and not is_same_pause then
    perform conveyor.record_pause_end(old);
  end if;
  if tg_op <> 'DELETE' and not is_same_pause then
    perform conveyor.stop_ramps(new);
  end if;
  if tg_op <> 'DELETE' then
    insert into conveyor.pause_history (action, actor, queue_name, job_name, hold, reason, expires_at, group_name)
    values (case when is_same_pause then 'changed' else 'paused' end,
            case tg_op when 'INSERT' then new.paused_by else conveyor.actor() end,
            new.queue_name, new.job_name, new.hold, new.reason, new.expires_at,
            nullif(conveyor.group_of(new), '__all__'));
  end if;
  return null;
end $$;
revoke execute on function conveyor.record_pause_change() from public;
comment on function conveyor.record_pause_change() is 'conveyor-pg: private';

create trigger record after insert on conveyor.paused_job_names
  for each row when (not conveyor.is_copy(new.paused_at)) execute function conveyor.record_pause_change();
alter table conveyor.paused_job_names enable always trigger record;

create trigger record_change after update or delete on conveyor.paused_job_names
  for each row when (not conveyor.is_replicating()) execute function conveyor.record_pause_change();
alter table conveyor.paused_job_names enable always trigger record_change;

create trigger record_truncate before truncate on conveyor.paused_job_names
  when (not conveyor.is_replicating()) execute function conveyor.record_pause_change();
alter table conveyor.paused_job_names enable always trigger record_truncate;

create trigger record after insert on conveyor.paused_groups
  for each row when (not conveyor.is_copy(new.paused_at) and not conveyor.is_order_hold(new.paused_by, new.hold))
  execute function conveyor.record_pause_change();
alter table conveyor.paused_groups enable always trigger record;

create trigger record_change after update or delete on conveyor.paused_groups
  for each row when (not conveyor.is_replicating()) execute function conveyor.record_pause_change();
alter table conveyor.paused_groups enable always trigger record_change;

create trigger record_truncate before truncate on conveyor.paused_groups
  when (not conveyor.is_replicating()) execute function conveyor.record_pause_change();
alter table conveyor.paused_groups enable always trigger record_truncate;

-- Records a limit, a ramp, a canary or a breaker. Like any entry, it is a barrier and a wake-up.
-- The group is null unless it is about one group, or with '__all__' about each.
create function conveyor.record(action text, queue text, job_name text, detail text, group_name text default null)
returns void language sql as $$
  insert into conveyor.pause_history (action, queue_name, job_name, detail, actor, group_name)
  values (action, queue, job_name, detail, conveyor.actor(), group_name)
$$;

-- Entries about groups can outnumber the rest by thousands, so each kind is read apart: 0 is about no
-- group, 1 is what a person did to one, and 2 is what a machine did. The indexes spell this out.
create function conveyor.kind_of_entry(group_name text, actor text) returns integer language sql immutable
  return case when group_name is null then 0 when actor ~ '^(job [0-9]+|breaker|order)$' then 2 else 1 end;

-- The latest entries of the kinds up to `last_kind` that reach any of a target's jobs, newest first.
create function conveyor.latest_history(queue text, name text, most integer, last_kind integer default 2)
returns setof conveyor.pause_history language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
  if queue = '__all__' and name = '__all__' and last_kind = 2 then
    return query select * from conveyor.pause_history order by id desc limit most;
  elsif queue = '__all__' and name = '__all__' then
    return query select h.* from generate_series(0, last_kind) kind, lateral (
      select * from conveyor.pause_history where conveyor.kind_of_entry(group_name, actor) between kind and kind
      order by conveyor.kind_of_entry(group_name, actor) desc, id desc limit most) h
    order by id desc limit most;
  elsif name = '__all__' then
    return query select h.* from unnest(array[queue, '__all__']) q, generate_series(0, last_kind) kind, lateral (
      select * from conveyor.pause_history
      where conveyor.kind_of_entry(group_name, actor) = kind and queue_name between q and q
      order by queue_name desc, id desc limit most) h
    order by id desc limit most;
  elsif queue = '__all__' then
    return query select h.* from unnest(array[name, '__all__']) n, generate_series(0, last_kind) kind, lateral (
      select * from conveyor.pause_history
      where conveyor.kind_of_entry(group_name, actor) = kind and job_name between n and n
      order by job_name desc, id desc limit most) h
    order by id desc limit most;
  else
    return query select h.*
    from unnest(array[queue, '__all__']) q, unnest(array[name, '__all__']) n, generate_series(0, last_kind) kind, lateral (
      select * from conveyor.pause_history
      where conveyor.kind_of_entry(group_name, actor) = kind
        and array[queue_name, job_name] between array[q, n] and array[q, n]
      order by array[queue_name, job_name] desc, id desc limit most) h
    order by id desc limit most;
  end if;
end $$;

-- The same for one group's jobs. It reads no entry of any other group.
create function conveyor.latest_group_history(queue text, name text, wanted text, most integer)
returns setof conveyor.pause_history language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
  return query
    select * from conveyor.latest_history(queue, name, most, 0)
    union all
    select h.* from unnest(array[wanted, '__all__']) g, lateral (
      select * from conveyor.pause_history
      where group_name between g and g and conveyor.intersects(queue_name, job_name, queue, name) is true
      order by group_name desc, id desc limit most) h
    order by id desc limit most;
end $$;

-- The id of the last entry that was written before a moment, or 0. An expiry cannot tell, as it bears
-- the time when its pause ended.
create function conveyor.history_id_at(moment timestamptz) returns bigint
language plpgsql stable set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return coalesce((select id from conveyor.pause_history where happened_at < moment and action <> 'expired'
                   order by id desc limit 1), 0);
end $$;

-- The entries that follow an id, oldest first.
create function conveyor.history_after(last_id bigint, most integer) returns setof conveyor.pause_history
language plpgsql stable set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return query select * from conveyor.pause_history where id > last_id order by id limit most;
end $$;

-- Reads a batch of the automatic entries after `last_id`, and deletes those that are 30 days old, or an
-- hour old and 200,000 ids behind. Returns the id to go on from, which is `last_id` if none was that old.
--
-- The entry that last began or ended each hold stays. So a reader that has been away, for however
-- long, still ends up knowing what is paused. So does the newest entry, whose id tells of changes.
-- Groups come and go without end, so for them only the start of a pause that is still there stays.
create function conveyor.prune_history(last_id bigint) returns bigint language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
  newest constant bigint := (select id from conveyor.pause_history order by id desc limit 1);
  entry conveyor.pause_history;
  target text[] collate "C";
  is_needed boolean;
  doomed bigint[] := '{}';
begin
  for entry in
    select * from conveyor.pause_history
    where id > last_id and id < newest
      and (hold = 'handler' and actor ~ '^job [0-9]+$'
           or actor = 'breaker' and (hold = 'breaker' or action in ('canary', 'ramp'))
           or actor = 'order' and group_name is not null)
    order by id limit 1000
  loop
    exit when entry.happened_at
      > statement_timestamp() - case when entry.id < newest - 200000 then interval '1 hour' else '30 days' end;
    last_id := entry.id;
    target := array[entry.queue_name, entry.job_name];
    if entry.action not in ('paused', 'resumed', 'expired') then
      is_needed := false;
    elsif entry.group_name is null then
      is_needed := (
        select false from conveyor.pause_history
        where conveyor.kind_of_entry(group_name, actor) = 0
          and array[queue_name, job_name] <= target and (array[queue_name, job_name], id) > (target, entry.id)
          and hold = entry.hold and action in ('paused', 'resumed', 'expired')
        order by array[queue_name, job_name], id limit 1) is null;
    else
      is_needed := entry.action = 'paused' and exists (
        select from conveyor.paused_groups
        where (group_name, queue_name, job_name, hold) = (entry.group_name, entry.queue_name, entry.job_name, entry.hold)
          and paused_at <= entry.happened_at);
    end if;
    if not is_needed then
      doomed := doomed || entry.id;
    end if;
  end loop;
  delete from conveyor.pause_history where ctid = any (array(
    select ctid from conveyor.pause_history where id = any (doomed) for update skip locked));
  return last_id;
end $$;
revoke execute on function conveyor.prune_history(bigint) from public;
comment on function conveyor.prune_history(bigint) is 'conveyor-pg: private';

create function conveyor.take_barrier(queue text, group_name text, may_unblock boolean) returns void
language plpgsql as $$
begin
  perform pg_advisory_xact_lock(conveyor.history_lock_key());
  perform pg_advisory_xact_lock(case when group_name is null or queue = '__all__' then conveyor.barrier_lock_key()
                                     else conveyor.group_barrier_lock_key(queue) end);
  if group_name is not null and may_unblock then
    perform conveyor.recheck_groups(queue, group_name);
  end if;
  -- 'history' names no queue, as release 0.1 takes a payload that it does not know for a queue's handover.
  -- It ignores what follows 'pauses'.
  perform pg_notify('conveyor', case when group_name is null then 'pauses:' || queue else 'history' end);
end $$;

-- SET CONSTRAINTS ALL IMMEDIATE would fire a deferred trigger early, and the barrier would then
-- stop every claim until that transaction ended. So the first trigger only arms a second one.
create or replace function conveyor.defer_barrier() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  set constraints conveyor.cross_barrier deferred;
  update conveyor.pause_history set id = -id where id = new.id;
  return null;
end $$;
revoke execute on function conveyor.defer_barrier() from public;
comment on function conveyor.defer_barrier() is 'conveyor-pg: private';

create or replace function conveyor.cross_barrier() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  -- An entry about a worker names only the first of its queues.
  perform conveyor.take_barrier(case when new.worker_id is null then new.queue_name else '__all__' end,
                                new.group_name, new.action <> 'paused');
  update conveyor.pause_history
  set id = default,
      happened_at = coalesce(happened_at, clock_timestamp()),
      still_held = exists (select from conveyor.pauses_holding(new.queue_name, new.job_name, new.group_name))
  where id = new.id;
  return null;
end $$;
revoke execute on function conveyor.cross_barrier() from public;
comment on function conveyor.cross_barrier() is 'conveyor-pg: private';

-- An entry that a restore or a subscription copies in keeps the id and the time that it was given.
create constraint trigger defer_barrier after insert on conveyor.pause_history
  deferrable initially deferred for each row when (new.still_held is null and not conveyor.is_replicating())
  execute function conveyor.defer_barrier();
alter table conveyor.pause_history enable always trigger defer_barrier;

-- Only defer_barrier() arms this one. It may do so after its query has ended, when is_replicating() cannot tell.
create constraint trigger cross_barrier after update on conveyor.pause_history
  deferrable initially deferred for each row when (new.id < 0 and pg_trigger_depth() > 0)
  execute function conveyor.cross_barrier();
alter table conveyor.pause_history enable always trigger cross_barrier;

-- A pause that is copied in makes no entry, but it is a barrier and a wake-up all the same.
create function conveyor.cross_barrier_unrecorded() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  if tg_op <> 'INSERT' then
    perform conveyor.take_barrier(old.queue_name, nullif(conveyor.group_of(old), '__all__'), true);
  end if;
  if tg_op <> 'DELETE' and not (tg_table_name = 'paused_groups' and conveyor.is_order_hold(new.paused_by, new.hold)) then
    perform conveyor.take_barrier(new.queue_name, nullif(conveyor.group_of(new), '__all__'), false);
  end if;
  return null;
end $$;
revoke execute on function conveyor.cross_barrier_unrecorded() from public;
comment on function conveyor.cross_barrier_unrecorded() is 'conveyor-pg: private';

create constraint trigger cross_barrier_unrecorded after insert or update or delete on conveyor.paused_groups
  deferrable initially deferred for each row when (current_setting('session_replication_role') = 'replica')
  execute function conveyor.cross_barrier_unrecorded();
alter table conveyor.paused_groups enable always trigger cross_barrier_unrecorded;

create constraint trigger cross_barrier_unrecorded after insert or update or delete on conveyor.paused_job_names
  deferrable initially deferred for each row when (current_setting('session_replication_role') = 'replica')
  execute function conveyor.cross_barrier_unrecorded();
alter table conveyor.paused_job_names enable always trigger cross_barrier_unrecorded;

-- One row for each queue of each worker, alive or not.
create view conveyor.served_queues as
  select id as worker_id, queue_name, job_names, revision, paused_locally, seen_at + lease as expires_at, batches, is_lifo
  from conveyor.worker_leases
  union all
  select o.worker_id, o.queue_name, o.job_names, w.revision, w.paused_locally, w.expires_at, o.batches, w.is_lifo
  from conveyor.other_queues o, lateral (
    select revision, paused_locally, seen_at + lease as expires_at, is_lifo from conveyor.worker_leases
    where id = o.worker_id offset 0) w;

-- No index finds one worker's jobs, as every claim would pay for it. So all are counted in one pass.
create or replace view conveyor.workers as
  select w.id, w.queue_name, w.job_names, w.host, w.pid, w.concurrency,
         coalesce(((select jsonb_object_agg(worker_id, jobs) from (
           select worker_id, count(*) as jobs from conveyor.jobs
           where state = 'active' and worker_id is not null group by 1) counted) -> w.id)::bigint, 0) as running,
         w.paused_locally or p.worker_id is not null as paused,
         w.paused_locally, p.paused_by, w.started_at, w.seen_at,
         w.queue_name || array(select queue_name from conveyor.other_queues where worker_id = w.id order by place)
           as queue_names,
         jsonb_build_object(w.queue_name, w.job_names) || coalesce(
           (select jsonb_object_agg(queue_name, job_names) from conveyor.other_queues where worker_id = w.id), '{}')
           as job_names_by_queue
  from conveyor.worker_leases w left join conveyor.worker_pauses p on p.worker_id = w.id
  where w.seen_at + w.lease > statement_timestamp();

revoke execute on function conveyor.set_worker_paused() from public;
comment on function conveyor.set_worker_paused() is 'conveyor-pg: private';

-- After an outage every lease has lapsed, the living workers' too. So a worker is presumed dead
-- only by an observer that has itself been in touch with the database for half of that lease, or
-- for the 15 s that any living worker needs to reconnect.
create or replace function conveyor.is_presumed_dead(worker text, observed interval) returns boolean
language sql stable
  return not exists (
    select from conveyor.worker_leases w
    where w.id = worker and (w.seen_at + w.lease > clock_timestamp() or observed < least(w.lease / 2, '15 s')));

-- Whether a worker's lease has lapsed. Reports go by this alone; a rescue waits to be surer.
create function conveyor.is_silent(worker text) returns boolean language sql stable
  return conveyor.is_presumed_dead(worker, '1 day');

-- An alias is forgotten when a worker starts that takes its name, and no worker declares it any more.
create function conveyor.register_aliases() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  if not jsonb_path_exists(coalesce(new.job_options, '{}'), '$.*.alias_of')
      and not exists (select from conveyor.job_aliases where queue_name = new.queue_name) then
    return null;
  end if;
  perform pg_advisory_xact_lock(conveyor.alias_lock_key());
  insert into conveyor.job_aliases (queue_name, alias, job_name)
  select new.queue_name, key, value ->> 'alias_of' from jsonb_each(new.job_options) where value ? 'alias_of'
  on conflict do nothing;
  delete from conveyor.job_aliases where ctid = any (array(
    select ctid from conveyor.job_aliases a
    where queue_name = new.queue_name and job_name = any (new.job_names) and not exists (
      select from (select job_options from conveyor.worker_leases where queue_name = new.queue_name
                   union all
                   select job_options from conveyor.other_queues where queue_name = new.queue_name) declared
      where job_options -> a.alias ->> 'alias_of' = a.job_name)
    for update skip locked));
  return null;
end $$;
revoke execute on function conveyor.register_aliases() from public;
comment on function conveyor.register_aliases() is 'conveyor-pg: private';

create trigger register_aliases after insert on conveyor.worker_leases
  for each row when (new.job_names is not null) execute function conveyor.register_aliases();

create trigger register_aliases after insert on conveyor.other_queues
  for each row when (new.job_names is not null) execute function conveyor.register_aliases();

-- Takes the barriers that a claim of this job would, or returns false at once.
create function conveyor.try_barriers(queue text, its_group text) returns boolean language sql
  return pg_try_advisory_xact_lock_shared(conveyor.barrier_lock_key())
     and (its_group is null or pg_try_advisory_xact_lock_shared(conveyor.group_barrier_lock_key(queue)));

-- Whether a pause covers a running job, other than one that the job was let through as a canary.
create function conveyor.is_held_while_running(job bigint) returns boolean language plpgsql stable as $$
begin
  return exists (
    select from conveyor.jobs j where id = job and (
      exists (select from conveyor.worker_pauses where worker_id = j.worker_id offset 0)
      or exists (select from conveyor.pauses_holding(j.queue_name, j.name, j.group_name) p
                 where not exists (
                   select from conveyor.spent_canaries
                   where (pause_queue, pause_name, pause_hold, pause_group, job_id)
                       = (p.queue_name, p.job_name, p.hold, p.group_name, job) offset 0) offset 0)) is true);
end $$;

-- Carries out what many of a worker's handlers have asked for, and waits for no lock. It can be called again
-- after a lost reply. The reply names requests by their places:
--   lost   their claims are over, so nothing was written
--   busy   a lock was in the way, so they must be sent again
--   held   pausable, and covered by a pause
--   steps  what was loaded, and how each wait stands
create function conveyor.exchange_steps(worker text, given json) returns text language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_memoize = off set jit = off
set plan_cache_mode = force_generic_plan set lock_timeout = '2s' as $$
declare
  requests constant conveyor.step_request[] := array(
    select r from json_populate_recordset(null::conveyor.step_request, given) r);
  can_read_pauses boolean := true;
  owned conveyor.step_request[];
  unmarked bigint[];  -- the jobs that are getting their first step
  must_read boolean;  -- Some request needs more of an answer than that its result was stored.
  lost integer[] := '{}';
  busy integer[] := '{}';
  held integer[] := '{}';
  steps json := '[]';
begin
  begin
    lock table conveyor.paused_job_names, conveyor.paused_groups in access share mode nowait;
  exception when lock_not_available then
    can_read_pauses := false;
  end;
  select coalesce(array_agg(r), '{}'), array_agg(r.id) filter (where writes and is_marked is not true),
         bool_or(loads or pausable or kind <> 'run')
  into owned, unmarked, must_read
  from unnest(requests) r, lateral (
    select queue_name, group_name, has_steps and min_revision >= 2 as is_marked from conveyor.jobs
    where id = r.id and (state = 'active' and claim = r.claim and worker_id = worker) is true
    for no key update skip locked) job
  where case when pausable then can_read_pauses and conveyor.try_barriers(queue_name, group_name) else true end;

  if unmarked is not null then
    update conveyor.jobs set has_steps = true, min_revision = greatest(min_revision, 2), quiet_toggle = not quiet_toggle
    where id = any (unmarked);
  end if;
  insert into conveyor.steps as old (job_id, kind, name, result, finished_at, due_at, awaited_by, has_timed_out)
  select id, kind, name, result, case when kind = 'run' or seconds = 0 then statement_timestamp() end,
         statement_timestamp() + make_interval(secs => seconds),
         case when kind <> 'run' and seconds is distinct from 0 then claim end, (kind = 'signal' and seconds = 0) is true
  from unnest(owned) where kind <> 'children'
  on conflict (job_id, kind, name) do update
  set finished_at = case when old.due_at <= statement_timestamp() then statement_timestamp() end,
      has_timed_out = (old.kind = 'signal' and old.due_at <= statement_timestamp()) is true,
      awaited_by = case when (old.due_at <= statement_timestamp()) is not true then excluded.awaited_by end
  where old.finished_at is null;

  if must_read then
    perform conveyor.take_children_step(id, claim, name, result #>> '{}') from unnest(owned) where kind = 'children';
    select coalesce(json_agg(json_build_array(place, s.kind, s.name, s.result, finished_at is not null, has_timed_out, child_ids)), '[]'),
           array(select place from unnest(owned) where case when pausable then conveyor.is_held_while_running(id) end)
    into steps, held
    from unnest(owned) r, lateral (
      select * from conveyor.steps where loads and job_id = r.id
      union all
      select * from conveyor.steps where r.kind <> 'run' and (job_id, kind, name) = (r.id, r.kind, r.name) offset 0) s;
  end if;
  if cardinality(owned) < cardinality(requests) then
    select coalesce(array_agg(place) filter (where is_ours is not true), '{}'), coalesce(array_agg(place) filter (where is_ours), '{}')
    into lost, busy
    from unnest(requests) r left join lateral (
      select state = 'active' and claim = r.claim and worker_id = worker from conveyor.jobs where id = r.id offset 0) job (is_ours) on true
    where place not in (select place from unnest(owned));
  end if;
  return json_build_object('lost', lost, 'busy', busy, 'held', held, 'steps', steps);
end $$;
revoke execute on function conveyor.exchange_steps(text,json) from public;
comment on function conveyor.exchange_steps(text,json) is 'conveyor-pg: private';

-- A procedure, for the same reasons as fetch_next_jobs.
create procedure conveyor.commit_steps(worker text, given json, inout reply text default null) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  reply := conveyor.exchange_steps(worker, given);
  commit;
end $$;

-- Stores a step as its handler's transaction commits. An error aborts that transaction.
create function conveyor.confirm_step(job bigint, its_claim bigint, step text, value json) returns void language plpgsql as $$
declare
  is_marked boolean;
begin
  select has_steps and min_revision >= 2 into is_marked from conveyor.jobs
  where id = job and (state = 'active' and claim = its_claim) is true for no key update;
  if not found then
    raise object_not_in_prerequisite_state using message = format('this attempt no longer owns job %s', job);
  elsif is_marked is not true then
    update conveyor.jobs set has_steps = true, min_revision = greatest(min_revision, 2) where id = job;
  end if;
  insert into conveyor.steps (job_id, kind, name, result, finished_at) values (job, 'run', step, value, statement_timestamp());
end $$;

-- Records a step in a handler's own transaction, which was `began_in` before the step's function was called.
-- Until that commits, the step has a key of its claim's own and the job's row is not locked, so a worker
-- that freezes in between holds up no rescue, signal or later attempt.
create function conveyor.save_step(job bigint, its_claim bigint, step text, value json, began_in text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  if pg_current_xact_id()::text <> began_in then
    raise invalid_transaction_termination using message = 'the step''s transaction has ended';
  elsif current_setting('session_replication_role') = 'replica'  -- No trigger would fire.
        or not exists (select from conveyor.jobs where id = job and (state = 'active' and claim = its_claim) is true) then
    perform conveyor.confirm_step(job, its_claim, step, value);
  else
    insert into conveyor.steps (job_id, kind, name, result, awaited_by) values (job, 'uncommitted ' || its_claim, step, value, its_claim);
  end if;
end $$;
revoke execute on function conveyor.save_step(bigint,bigint,text,json,text) from public;
comment on function conveyor.save_step(bigint,bigint,text,json,text) is 'conveyor-pg: private';

create function conveyor.on_step_committing() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  delete from conveyor.steps where ctid = new.ctid;
  perform conveyor.confirm_step(new.job_id, new.awaited_by, new.name, new.result);
  return null;
end $$;
revoke execute on function conveyor.on_step_committing() from public;
comment on function conveyor.on_step_committing() is 'conveyor-pg: private';

create constraint trigger committing after insert on conveyor.steps deferrable initially deferred for each row
  when (new.kind ^@ 'uncommitted') execute function conveyor.on_step_committing();

-- When a job that is suspending must run again. The caller has locked its row, and this function is volatile, so
-- it sees every signal that will not find the job suspended. A child that it misses leaves a check.
create function conveyor.wake_time(job bigint, its_claim bigint) returns timestamptz language plpgsql as $$
begin
  return greatest(statement_timestamp(), (
    select min(case when finished_at is not null or kind = 'children' and conveyor.have_finished(job, child_ids) then '-infinity'
                    else coalesce(due_at, '9000-01-01T00:00Z') end)
    from conveyor.steps where job_id = job and awaited_by = its_claim));
end $$;

-- A job that is deleted takes its steps with it: see job_triggers.sql. So does a whole table, whose ids may be used again.
create function conveyor.on_jobs_truncated() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  delete from conveyor.steps;
  return null;
end $$;
revoke execute on function conveyor.on_jobs_truncated() from public;
comment on function conveyor.on_jobs_truncated() is 'conveyor-pg: private';

create trigger truncated after truncate on conveyor.jobs execute function conveyor.on_jobs_truncated();

-- Returns 'sent', or why not: 'duplicate', 'timed-out', 'finished' or 'missing'. With `queue_name`, a job of
-- any other queue is missing.
create function conveyor.signal(job_id bigint, name text, data jsonb default 'null', queue_name text default null)
returns text language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  job constant bigint := job_id;
  step constant conveyor.label := name;
  value constant json := coalesce(data, 'null');
  most_signals constant integer := 1000;
  most_bytes constant integer := 1024 * 1024;
  its record;
  earlier conveyor.steps;
  is_awaited boolean;
begin
  if step is null then
    raise check_violation using message = 'a signal needs a name';
  elsif octet_length(value::text) > most_bytes then
    raise check_violation using message = 'a signal''s data is at most 1 MiB: store the rest elsewhere, and send its key';
  end if;
  select state, claim into its from conveyor.jobs j
  where id = job and (j.queue_name <> signal.queue_name) is not true for no key update;
  if not found then
    return 'missing';
  end if;
  select * into earlier from conveyor.steps s where (s.job_id, kind, s.name) = (job, 'signal', step);
  if earlier.finished_at is not null then
    -- A worker may have skipped the job for our lock, and a write wakes it.
    update conveyor.jobs set has_steps = true where id = job and its.state in ('waiting', 'delayed');
    return case when earlier.has_timed_out then 'timed-out' else 'duplicate' end;
  elsif its.state in ('completed', 'failed', 'cancelled') then
    return 'finished';
  elsif (select count(*) >= most_signals or sum(octet_length(result::text)) + octet_length(value::text) > 16 * most_bytes
         from conveyor.steps s where (s.job_id, kind) = (job, 'signal') and finished_at is not null and not has_timed_out) then
    raise check_violation using message = format('job %s can keep no more signals: the limits are 1,000 and 16 MiB', job);
  end if;
  insert into conveyor.steps (job_id, kind, name, result, finished_at) values (job, 'signal', step, value, statement_timestamp())
  on conflict on constraint steps_pkey do update set result = excluded.result, finished_at = excluded.finished_at;
  -- The row is written even if the job is not woken, for the same reason.
  is_awaited := its.state = 'delayed' and earlier.awaited_by = its.claim;
  update conveyor.jobs
  set has_steps = true, state = case when is_awaited then 'waiting' else state end,
      run_at = case when is_awaited then statement_timestamp() else run_at end
  where id = job;
  return 'sent';
end $$;
revoke execute on function conveyor.signal(bigint,text,jsonb,text) from public;
comment on function conveyor.signal(bigint,text,jsonb,text) is 'conveyor-pg: private';

create function conveyor.count_lines(logs jsonb) returns integer language sql immutable
  return case jsonb_typeof(logs) when 'array' then jsonb_array_length(logs) else 0 end;

create function conveyor.attempt_record(started_at timestamptz, worker text, logs jsonb) returns jsonb language sql stable
  return jsonb_build_object('started_at', case when isfinite(started_at) then started_at end, 'worker_id', worker,
                            'logs_end', conveyor.count_lines(logs));

-- The errors of a job whose first `dropped` log lines have gone, or null if they need not be written again.
create function conveyor.without_first_lines(errors jsonb, dropped integer) returns jsonb language plpgsql immutable as $$
begin
  if (errors @? 'strict $[*] ? (@.logs_end > 0)') is not true then
    return null;
  end if;
  return (select jsonb_agg(case jsonb_typeof(error -> 'logs_end') when 'number'
                           then error || jsonb_build_object('logs_end', greatest((error -> 'logs_end')::numeric - dropped, 0))
                           else error end order by place)
          from jsonb_array_elements(errors) with ordinality each (error, place));
end $$;

-- Records a retry, a final failure, or a job given back with its attempt unspent. Completions are in start.sql.
-- If someone has asked to cancel the job, any of those cancels it. Returns whether every one was recorded.
--
-- An error with the key `steps` is the ChildFailed of those steps, which spends no attempt.
create or replace function conveyor.return_jobs(worker text, outcomes jsonb) returns boolean
language plpgsql as $$
declare
  recorded integer;
begin
  update conveyor.jobs j
  set state = case when j.cancel_requested then 'cancelled' else o.state end,
      attempt = j.attempt - (o.error is null and o.state <> 'cancelled' or (o.error ? 'steps') is true)::integer,
      run_at = case when o.is_suspended then conveyor.wake_time(j.id, j.claim) when o.state = 'delayed'
        then statement_timestamp() + coalesce(make_interval(secs => o.delay),
                                              conveyor.retry_delay(j.attempt, j.backoff, j.max_backoff))
        else j.run_at end,
      finished_at = case when j.cancel_requested or o.state in ('failed', 'cancelled')
                         then statement_timestamp() end,
      failure_cause = case when o.state = 'failed' and j.cancel_requested is not true
                           then case when o.error ? 'steps' then 'child' else 'error' end end,
      errors = conveyor.with_error(j.errors, case when o.error is not null
                                             then o.error || conveyor.attempt_record(j.started_at, worker, j.logs) end)
  from jsonb_to_recordset(outcomes) o (id bigint, claim bigint, state text, delay float8, error jsonb, is_suspended boolean),
  lateral (select ctid from conveyor.jobs
           where id = o.id and (state = 'active' and claim = o.claim and worker_id = worker) is true
           for no key update skip locked) owned
  where j.ctid = owned.ctid;
  get diagnostics recorded = row_count;
  return recorded = jsonb_array_length(outcomes);
end $$;

-- Which outcomes are not on record, as [id, claim, still_owned]. One that is still owned was
-- locked and can be sent again; the rest came too late. An outcome that was recorded by an earlier
-- call, whose reply was lost, is on record.
create or replace function conveyor.unrecorded_outcomes(worker text, ids bigint[], claims bigint[], outcomes jsonb)
returns json language plpgsql as $$
begin
  -- That earlier commit may not have reached a synchronous replica. A row lock is a write, so it
  -- makes this commit wait for the replica before the worker forgets the outcome.
  perform from conveyor.jobs
  where id = any (ids || array(select (jsonb_array_elements(outcomes) -> 'id')::bigint))
  for key share skip locked;
  return (
    select json_agg(json_build_array(o.id, o.claim, coalesce(j.state = 'active', false)))
    from (select id, claim, 'completed' as state from unnest(ids, claims) c (id, claim)
          union all
          select * from jsonb_to_recordset(outcomes) r (id bigint, claim bigint, state text)) o
    left join lateral (select state, cancel_requested, superseded_by, failure_cause from conveyor.jobs
                       where id = o.id and (claim = o.claim and worker_id = worker) is true) j on true
    where (j.state = o.state or j.state in ('waiting', 'waiting-children') and o.state in ('waiting', 'delayed')
           or j.state = 'cancelled' and (j.cancel_requested or j.superseded_by is not null or j.failure_cause = 'expiry')) is not true);
end $$;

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
create or replace function conveyor.promote_due_jobs(queue text) returns float8 language plpgsql as $$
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

-- Whether a job has expired, and has yet to be cancelled for it. A job that is active runs on.
create function conveyor.is_expired(state text, expires_at timestamptz) returns boolean language sql stable as $$
  select expires_at is not null and expires_at <= statement_timestamp() and state in ('waiting', 'delayed', 'waiting-children')
$$;

-- Called by the triggers in job_triggers.sql. `new` is null for a job that has been deleted.
create function conveyor.follow_expiry_change(old conveyor.jobs, new conveyor.jobs) returns void language plpgsql as $$
begin
  if (old.queue_name, old.expires_at) is not distinct from (new.queue_name, new.expires_at)
     and (old.state in ('waiting', 'delayed', 'waiting-children') or new.state not in ('waiting', 'delayed', 'waiting-children')) then
    return;
  end if;
  delete from conveyor.expiries where ctid = any (array(
    select ctid from conveyor.expiries where (queue_name, expires_at, job_id) = (old.queue_name, old.expires_at, old.id)
    for update skip locked));
  if new.expires_at is not null then
    insert into conveyor.expiries
    values (new.queue_name, new.expires_at, new.id, new.ordered or num_nonnulls(new.parent_id, new.dedup_key) > 0);
    perform conveyor.wake(new.queue_name);
    if new.min_revision is null then
      update conveyor.jobs set min_revision = 2 where id = new.id and (min_revision is null) is true;
    end if;
  end if;
end $$;

-- Cancels those of the jobs that have expired, and returns how many. It waits for no row.
create function conveyor.expire_jobs(ids bigint[]) returns integer language plpgsql as $$
declare
  expired integer;
begin
  update conveyor.jobs
  set state = 'cancelled', finished_at = statement_timestamp(), failure_cause = 'expiry',
      errors = conveyor.with_error(errors, jsonb_build_object('type', 'Expired', 'message', concat(
        'it expired at ', to_char(expires_at at time zone 'UTC', 'YYYY-MM-DD HH24:MI:SS'), ' UTC, before it could start',
        case when claim > 0 then ' again' end)))
  where ctid = any (array(
    select ctid from conveyor.jobs where id = any (ids) and conveyor.is_expired(state, expires_at) is true
    for no key update skip locked));
  get diagnostics expired = row_count;
  return expired;
end $$;

-- The chore, for one batch. The limit comes after the locks, so a job that a console has locked keeps
-- its row and holds up no other.
create function conveyor.sweep_expiries(queue text, out expired integer, out has_more boolean) language plpgsql
security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s'
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set plan_cache_mode = force_generic_plan
set jit = off as $$
declare
  batch constant integer := 2000;
  ids bigint[];
begin
  with taken as (
    delete from conveyor.expiries where ctid = any (array(
      select ctid from conveyor.expiries e
      where queue_name = queue and expires_at <= statement_timestamp()
        and (exists (select from conveyor.jobs where id = e.job_id and conveyor.is_expired(state, expires_at) is true
                     for no key update skip locked)
             or not exists (select from conveyor.jobs where id = e.job_id and conveyor.is_expired(state, expires_at) is true offset 0))
      order by expires_at, job_id limit batch for update skip locked))
    returning job_id)
  select array_agg(job_id), count(*) = batch into ids, has_more from taken;
  expired := case when ids is null then 0 else conveyor.expire_jobs(ids) end;
end $$;
revoke execute on function conveyor.sweep_expiries(text) from public;
comment on function conveyor.sweep_expiries(text) is 'conveyor-pg: private';

-- How many jobs of a queue the chore has to look at, up to `most`.
create function conveyor.count_due_expiries(queue text, most integer) returns table (due bigint) language sql stable as $$
  select count(*) from (select from conveyor.expiries where queue_name = queue and expires_at <= statement_timestamp()
                        order by expires_at, job_id limit most) first
$$;

-- Claims step over expired jobs one by one, until the chore has fallen far behind. find_due_work() then says so
-- for the rest of its transaction, and the claim goes name by name, from the heads that live_head() finds.
create function conveyor.has_expired_backlog() returns boolean language sql stable
  return current_setting('conveyor_pg.has_expired_backlog', true) is not distinct from 'on';

-- The casts check each value once for its run. OFFSET 0 keeps them from being repeated for each job.
create function conveyor.jobs_in(queue text, runs jsonb) returns table (
  data jsonb, queue_name conveyor.label, name conveyor.label, state conveyor.job_state, priority integer,
  created_at conveyor.moment, run_at conveyor.moment, max_attempts conveyor.allowance,
  max_stalls conveyor.allowance, timeout conveyor.span, backoff conveyor.span, max_backoff conveyor.span,
  parent_id bigint, on_child_failure text, dedup_key text, dedup_until timestamptz, meta conveyor.meta,
  has_default_attempts boolean, has_default_stalls boolean, group_name text, ordered boolean, skip_failed boolean,
  expires_at timestamptz, min_revision smallint
) language sql stable as $$
  select jsonb_array_elements(data), queue_name, name, state, priority, created_at, run_at, max_attempts,
         max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta,
         has_default_attempts, has_default_stalls, jsonb_array_elements_text(groups), ordered, skip_failed,
         expires_at, case when expires_at is not null then 2::smallint end
  from (
    select data, coalesce(queue_name, queue)::conveyor.label as queue_name, name::conveyor.label,
           case when on_child_failure is null then 'waiting' else 'waiting-children' end::conveyor.job_state as state,
           coalesce(priority, 0) as priority, statement_timestamp()::conveyor.moment as created_at,
           coalesce(run_at, statement_timestamp() + make_interval(secs => delay),
                    statement_timestamp())::conveyor.moment as run_at,
           coalesce(max_attempts, conveyor.default_max_attempts())::conveyor.allowance as max_attempts,
           coalesce(max_stalls, conveyor.default_max_stalls())::conveyor.allowance as max_stalls,
           make_interval(secs => timeout)::conveyor.span as timeout,
           make_interval(secs => backoff)::conveyor.span as backoff,
           make_interval(secs => max_backoff)::conveyor.span as max_backoff, parent_id, on_child_failure,
           dedup_key, statement_timestamp() + make_interval(secs => dedup_window) as dedup_until,
           meta::conveyor.meta, max_attempts is null as has_default_attempts, max_stalls is null as has_default_stalls,
           groups, ordered is true as ordered, skip_failed is true as skip_failed,
           least(expires_at, statement_timestamp() + make_interval(secs => expires)) as expires_at
    from jsonb_to_recordset(runs) g (
      queue_name text, name text, data jsonb, priority integer, delay float8, run_at timestamptz,
      max_attempts integer, max_stalls integer, timeout float8, backoff float8, max_backoff float8,
      parent_id bigint, on_child_failure text, dedup_key text, dedup_window float8, meta jsonb,
      groups jsonb, ordered boolean, skip_failed boolean, expires float8, expires_at timestamptz)
    offset 0) checked
$$;

-- Returns the ids, which rise in the order given. An argument cannot be renamed under producers that
-- are calling the function, so `runs` is an alias.
create or replace function conveyor.insert_jobs(queue text, groups jsonb) returns bigint[] language plpgsql as $$
declare
  runs alias for groups;
  ids bigint[];
begin
  with added as (
    insert into conveyor.jobs (data, queue_name, name, state, priority, created_at, run_at, max_attempts,
      max_stalls, timeout, backoff, max_backoff, parent_id, on_child_failure, dedup_key, dedup_until, meta,
      has_default_attempts, has_default_stalls, group_name, ordered, skip_failed, expires_at, min_revision)
    select * from conveyor.jobs_in(queue, runs)
    returning id)
  select array_agg(id) into ids from added;
  return ids;
end $$;

-- The usual add, of one job with no other options. Most of what an add costs is the preparing of its columns.
create function conveyor.insert_job(
  queue text, job_name text, payload jsonb, its_priority integer, attempts integer, its_meta jsonb, its_group text, is_ordered boolean
) returns text language plpgsql as $$
declare
  added bigint;
begin
  insert into conveyor.jobs (queue_name, name, data, priority, max_attempts, max_stalls, has_default_attempts,
                             has_default_stalls, meta, group_name, ordered)
  values (queue, job_name, payload, its_priority, coalesce(attempts, conveyor.default_max_attempts()),
          conveyor.default_max_stalls(), attempts is null, true, its_meta, its_group, is_ordered)
  returning id into added;
  return conveyor.receipt(array[added]);
end $$;

-- For the adds of several callers, who tell their jobs apart by position.
create function conveyor.insert_merged_jobs(runs jsonb, expected integer) returns text language plpgsql as $$
declare
  ids constant bigint[] := conveyor.insert_jobs(null, runs);
begin
  if cardinality(ids) is distinct from expected then
    raise exception 'a trigger skipped one of these jobs';
  end if;
  return conveyor.receipt(ids);
end $$;

-- `chunks` has an array of runs on each line. A run's `parent` is the position of an earlier job, and the
-- jobs of a run that has none are children of `above`.
create function conveyor.insert_flows(chunks text, above bigint) returns bigint[] language plpgsql as $$
declare
  chunk text;
  run jsonb;
  added bigint;
  ids bigint[] := '{}';
begin
  foreach chunk in array string_to_array(chunks collate "C", chr(10)) loop
    for run in select jsonb_array_elements(chunk::jsonb) loop
      run := run || jsonb_build_object('parent_id', coalesce(ids[(run -> 'parent')::integer], above));
      foreach added in array conveyor.insert_jobs(null, jsonb_build_array(run)) loop
        ids[cardinality(ids) + 1] := added;  -- in place, where || would copy the array each time
      end loop;
    end loop;
  end loop;
  return ids;
end $$;

-- For a flow, or a batch too large for one jsonb value.
create or replace function conveyor.insert_chunks(queue text, chunks text, is_flow boolean) returns bigint[]
language plpgsql as $$
declare
  chunk text;
  ids bigint[] := '{}';
begin
  if is_flow then
    return conveyor.insert_flows(chunks, null);
  end if;
  foreach chunk in array string_to_array(chunks collate "C", chr(10)) loop
    ids := ids || conveyor.insert_jobs(queue, chunk::jsonb);
  end loop;
  return ids;
end $$;

-- The rows of dedup_keys to lock for a job. Each group has its own, so that tenants do not wait for each
-- other. An add for the whole queue need not lock the other groups' rows: if it misses one of their
-- adds, the result is as if it had come first.
create function conveyor.keys_to_lock(key text, job_group text, spans_queue boolean) returns text[]
language sql immutable as $$
  select case when job_group is null then array[key]
              when spans_queue then array[key, job_group || chr(31) || key] else array[job_group || chr(31) || key] end
$$;

-- The indexes' expression. Queries must have it exactly, and it is inlined into them.
create function conveyor.rank_in_line(state text, finished_at timestamptz, dedup_until timestamptz)
returns timestamptz language sql immutable as $$
  select case when finished_at is not null then greatest(finished_at, dedup_until)
              when state = 'waiting-children' then '9999-01-01T00:00Z' else 'infinity' end
$$;

-- The first in line of one name and group. If `job_name` is null, the first of each name that has no
-- group, and the first of all that have one. With `all_unfinished`, also those that wait behind them.
-- It skips the jobs that rank above `highest`.
create function conveyor.jobs_in_line(
  queue text, wanted text, job_name text, job_group text, all_unfinished boolean default false,
  highest timestamptz default 'infinity'
) returns table (job_id bigint, rank timestamptz) language plpgsql stable rows 1
set enable_seqscan = off set enable_sort = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  this_name text collate "C" := job_name;
  this_group constant text collate "C" := coalesce(case when job_name is not null then job_group end, '');
begin
  loop
    if job_name is null then
      select name into this_name from conveyor.jobs
      where queue_name = queue and dedup_key collate "C" = wanted and coalesce(group_name, '') = this_group
        and name > coalesce(this_name, '')
      order by name, conveyor.rank_in_line(state, finished_at, dedup_until) desc, id limit 1;
      exit when not found;
    end if;
    for job_id, rank in
      select id, conveyor.rank_in_line(state, finished_at, dedup_until) from conveyor.jobs
      where queue_name = queue and dedup_key collate "C" = wanted and coalesce(group_name, '') = this_group
        and name = this_name and conveyor.rank_in_line(state, finished_at, dedup_until) <= highest
      order by 2 desc, id limit case when not all_unfinished then 1 end
    loop
      return next;
      exit when rank < '9999-01-01T00:00Z';
    end loop;
    if job_name is not null then
      return;
    end if;
  end loop;
  for job_id, rank in
    select id, conveyor.rank_in_line(state, finished_at, dedup_until) from conveyor.jobs
    where queue_name = queue and dedup_key collate "C" = wanted and group_name is not null
      and conveyor.rank_in_line(state, finished_at, dedup_until) <= highest
    order by 2 desc, id limit case when not all_unfinished then 1 end
  loop
    return next;
    exit when rank < '9999-01-01T00:00Z';
  end loop;
end $$;

-- The job that holds a key, for one name and group or, if `job_name` is null, for the whole queue.
create function conveyor.job_with_key(queue text, wanted text, job_name text default null, job_group text default null)
returns conveyor.jobs language plpgsql as $$
declare
  job conveyor.jobs;
begin
  select * into job from conveyor.jobs
  where id = (select job_id from conveyor.jobs_in_line(queue, wanted, job_name, job_group) order by rank desc, job_id limit 1)
    and (finished_at is null or dedup_until > clock_timestamp());
  return job;
end $$;

-- The one name that a run's key applies to, or null for every name. A run that gives no scope has
-- the whole queue's.
create function conveyor.name_in_scope(run jsonb) returns text language sql immutable
  return case when run ->> 'dedup_scope' = 'name' then run ->> 'name' end;

create function conveyor.group_of_run(run jsonb) returns text language sql immutable
  return run -> 'groups' ->> 0;

create function conveyor.keys_of_run(run jsonb) returns text[] language sql immutable
  return conveyor.keys_to_lock(run ->> 'dedup_key', conveyor.group_of_run(run), conveyor.name_in_scope(run) is null);

-- Puts a run's job in the place of the key's other jobs. It replaces one
-- that has never started, or else is added. The rest are superseded, and so never start again.
create function conveyor.debounce(queue text, run jsonb, out job conveyor.jobs, out is_duplicate boolean)
language plpgsql as $$
declare
  others bigint[] := array(
    select job_id from conveyor.jobs_in_line(
      queue, run ->> 'dedup_key', conveyor.name_in_scope(run), conveyor.group_of_run(run), true));
  newest bigint;
  must_wait boolean;
  has_expired boolean;
begin
  -- The caller has locked these jobs, but for any that another group has added since.
  if conveyor.name_in_scope(run) is null then
    perform from conveyor.jobs where id = any (others) and (state <> 'completed') is true order by id for no key update;
  end if;
  select max(id) filter (where finished_at is null and claim = 0 and state <> 'active' and not conveyor.is_expired(state, expires_at)),
         bool_or(state = 'active'), bool_or(conveyor.is_expired(state, expires_at)), array_agg(id) filter (where state <> 'completed')
  into newest, must_wait, has_expired, others from conveyor.jobs where id = any (others);
  if has_expired then
    perform conveyor.expire_jobs(others);
  end if;
  is_duplicate := newest is not null;
  if is_duplicate then
    if conveyor.name_in_scope(run) is null then  -- A job that leaves its group takes that group's row with it.
      delete from conveyor.dedup_keys where ctid = any (array(
        select ctid from conveyor.dedup_keys
        where queue_name = queue and job_id = newest and key = (
          select (conveyor.keys_to_lock(dedup_key, group_name, false))[1] from conveyor.jobs
          where id = newest and (group_name <> coalesce(conveyor.group_of_run(run), '')) is true)
        for update skip locked));
    end if;
    update conveyor.jobs
    set (name, data, state, priority, run_at, max_attempts, max_stalls, timeout, backoff, max_backoff, meta,
         has_default_attempts, has_default_stalls, group_name, ordered, skip_failed, expires_at, min_revision) = (
      select n.name, n.data, case when must_wait then 'waiting-children'
                                  when n.run_at > statement_timestamp() then 'delayed' else 'waiting' end,
             n.priority, n.run_at, n.max_attempts, n.max_stalls, n.timeout, n.backoff, n.max_backoff, n.meta,
             n.has_default_attempts, n.has_default_stalls, n.group_name, n.ordered, n.skip_failed, n.expires_at, n.min_revision
      from conveyor.jobs_in(queue, jsonb_build_array(run)) n),
        is_key_shared = case when must_wait then true else is_key_shared end
    where id = newest returning * into job;
  else
    newest := (conveyor.insert_jobs(queue, jsonb_build_array(run)))[1];
    if must_wait then
      update conveyor.jobs set state = 'waiting-children', is_key_shared = true where id = newest;
    end if;
    select * into job from conveyor.jobs where id = newest;
  end if;
  if others <> array[newest] then
    update conveyor.jobs
    set superseded_by = newest, is_key_shared = case when state = 'active' then true end,
        state = case when state in ('active', 'failed') then state else 'cancelled' end,
        finished_at = case when state <> 'active' then coalesce(finished_at, statement_timestamp()) end
    where id = any (array_remove(others, newest)) and superseded_by is null;
  end if;
end $$;

-- Returns a row for each job given: the new job, or the one that it duplicates. Each run with a
-- key is one job. It locks the keys in sorted order, and then the jobs that it debounces, by id.
create or replace function conveyor.add_deduplicated_jobs(queue text, chunks text)
returns table (job conveyor.jobs, is_duplicate boolean) language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  runs jsonb[] := array(
    select jsonb_array_elements(chunk::jsonb) from string_to_table(chunks collate "C", chr(10)) chunk);
  run jsonb := runs[1];
  added bigint[];
  debounced record;
  overwritten int4multirange;
  spans_groups boolean;
  locked_key text;
  place integer := 0;
begin
  -- A lone duplicate takes no lock, so it does not queue behind other callers' transactions.
  if cardinality(runs) = 1 and not run ? 'dedup_replace' then
    job := conveyor.job_with_key(queue, run ->> 'dedup_key', conveyor.name_in_scope(run), conveyor.group_of_run(run));
    if job.id is not null and not conveyor.is_expired(job.state, job.expires_at) then
      return query select job, true;
      return;
    end if;
  end if;
  insert into conveyor.dedup_keys (queue_name, key)
  select distinct queue, unnest(conveyor.keys_of_run(g)) from unnest(runs) g where g ? 'dedup_key' order by 2
  on conflict (queue_name, key) do update set job_id = null where false;  -- which still locks the row
  perform from conveyor.jobs where id = any (array(
    select job_id from (
      select distinct g ->> 'dedup_key', conveyor.name_in_scope(g),
             case when conveyor.name_in_scope(g) is not null then conveyor.group_of_run(g) end
      from unnest(runs) g where g ? 'dedup_replace') lines (wanted, job_name, job_group),
      conveyor.jobs_in_line(queue, wanted, job_name, job_group, true))) and (state <> 'completed') is true
  order by id for no key update;

  -- Of a batch's debounces of one key, only the first and the last need be written. Updating a row
  -- again and again in one transaction would cost more each time. Groups are judged apart, unless
  -- some key spans them.
  if cardinality(runs) > 2 then
    spans_groups := exists (select from unnest(runs) g where g ? 'dedup_key' and conveyor.name_in_scope(g) is null);
    select range_agg(int4range(n, n + 1)) into overwritten from (
      select n::integer, lag(kind) over of_key = kind and lead(kind) over of_key = kind as is_between
      from unnest(runs) with ordinality given (g, n),
           jsonb_build_array(g -> 'name', g -> 'dedup_scope', g -> 'dedup_replace',
                             case when conveyor.name_in_scope(g) is not null then g -> 'groups' end) kind
      where g ? 'dedup_key'
      window of_key as (partition by g ->> 'dedup_key', case when not spans_groups then conveyor.group_of_run(g) end
                        order by n)) judged
    where is_between;
  end if;

  foreach run in array runs loop
    place := place + 1;
    if not run ? 'dedup_key' then
      added := conveyor.insert_jobs(queue, jsonb_build_array(run));
      return query select j, false from conveyor.jobs j where id = any (added) order by id;
      continue;
    elsif run ? 'dedup_replace' and (overwritten @> place) is not true then
      debounced := conveyor.debounce(queue, run);
      job := debounced.job;
      is_duplicate := debounced.is_duplicate;
    else
      loop  -- A job that has expired must not stand in for a new one, so it is ended here.
        job := conveyor.job_with_key(queue, run ->> 'dedup_key', conveyor.name_in_scope(run), conveyor.group_of_run(run));
        exit when not conveyor.is_expired(job.state, job.expires_at);
        perform from conveyor.jobs where id = job.id for no key update;
        perform conveyor.expire_jobs(array[job.id]);
      end loop;
      is_duplicate := job.id is not null;
      if not is_duplicate then
        added := conveyor.insert_jobs(queue, jsonb_build_array(run));
        select * into job from conveyor.jobs where id = added[1];
      end if;
    end if;
    if conveyor.name_in_scope(run) is null and job.dedup_scope is null and (not is_duplicate or run ? 'dedup_replace') then
      update conveyor.jobs set dedup_scope = 'queue' where id = job.id;
    end if;
    if job.group_name is distinct from conveyor.group_of_run(run) then  -- No job would delete this group's row.
      delete from conveyor.dedup_keys where (queue_name, key) = (queue, (conveyor.keys_of_run(run))[2]) and job_id is null;
    end if;
    foreach locked_key in array conveyor.keys_of_run(run) loop
      update conveyor.dedup_keys set job_id = job.id
      where (queue_name, key) = (queue, locked_key) and (not is_duplicate or job_id is null);
    end loop;
    return next;
  end loop;
end $$;
comment on function conveyor.add_deduplicated_jobs(text,text) is 'conveyor-pg: private';

-- The job that this one must wait for: the first in line for its key. Two ordered jobs of one group
-- never run together anyway, and the earlier would wait for ever if it waited for the later.
create function conveyor.job_ahead(job conveyor.jobs) returns bigint language sql stable as $$
  select job_id from (
    select job_id
    from conveyor.jobs_in_line(job.queue_name, job.dedup_key, case when job.dedup_scope is null then job.name end, job.group_name)
    order by rank desc, job_id limit 1) first
  where job_id <> job.id and case when job.ordered and job_id > job.id then not exists (
    select from conveyor.jobs where id = job_id and (ordered and group_name = job.group_name) is true) else true end
$$;

-- Who may go next once a job has let go of its key: the first that waits in that job's own name and
-- group, and the first that wait in the whole queue.
create function conveyor.next_in_line(queue text, wanted text, job_name text, job_group text) returns setof bigint
language sql stable as $$
  select job_id from conveyor.rank_in_line('waiting-children', null, null) waiting, unnest(array[job_name, null]) scope,
                     conveyor.jobs_in_line(queue, wanted, scope, job_group, false, waiting)
  where rank = waiting
$$;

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

create or replace function conveyor.recheck_parent(parent bigint) returns void language plpgsql as $$
begin
  insert into conveyor.flow_checks (parent_id) values (parent);
  perform conveyor.wake(queue_name) from conveyor.jobs where id = parent;
end $$;

create function conveyor.recheck_key(job conveyor.jobs) returns void language plpgsql as $$
begin
  insert into conveyor.flow_checks (parent_id, queue_name, dedup_key, job_name, group_name)
  values (job.id, job.queue_name, job.dedup_key, job.name, job.group_name);
  perform conveyor.wake(job.queue_name);
end $$;

-- A child outlives retention, and cannot be removed alone, until its parent has completed or gone.
create or replace function conveyor.is_needed_by(parent bigint) returns boolean language plpgsql stable
set enable_seqscan = off set jit = off as $$
begin
  return parent is not null
     and exists (select from conveyor.jobs where id = parent and (state <> 'completed') is true);
end $$;

-- Any one child in one of these states. The state is no constant, so that only jobs_by_parent fits.
create function conveyor.child_in(parent bigint, states text[]) returns bigint language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return (select child.id from unnest(states) wanted,
          lateral (select id from conveyor.jobs where parent_id = parent and state = wanted limit 1) child limit 1);
end $$;

create function conveyor.unfinished_child(parent bigint) returns bigint language sql stable
  return conveyor.child_in(parent, '{waiting,active,waiting-children,delayed}');

create function conveyor.fails_with_child(on_child_failure text) returns boolean language sql immutable
  return on_child_failure not in ('ignore', 'steps');

-- Whether a job that is in waiting-children must stay there for its children.
create function conveyor.must_wait_for_children(parent bigint, on_child_failure text) returns boolean language sql stable
  return case on_child_failure when 'steps' then conveyor.awaits_only_children(parent)
                               else conveyor.unfinished_child(parent) is not null end;

-- A child that a parent has failed for. It runs as its owner, so that any role can have a job explained.
create function conveyor.child_to_blame(parent bigint) returns bigint language plpgsql stable
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  return case (select on_child_failure from conveyor.jobs where id = parent)
    when 'steps' then (conveyor.uncaught_children(parent))[1] else conveyor.child_in(parent, '{failed,cancelled}') end;
end $$;
comment on function conveyor.child_to_blame(bigint) is 'conveyor-pg: anyone may run it';

-- The data of a chain's link, once the link before it has completed.
create function conveyor.with_passed_result(link bigint, on_child_failure text, own jsonb) returns jsonb
language plpgsql stable as $$
declare
  child constant bigint := conveyor.child_in(link, '{completed}');
  parameter constant text := substr(on_child_failure, length('pass ') + 1);
begin
  return coalesce((
    select case parameter when '' then coalesce(result, 'null') else own || jsonb_build_object(parameter, result) end
    from conveyor.jobs where id = child), own);
end $$;

-- A parent that release 0.1 failed has no failure_cause until the upgrade has filled it in.
create function conveyor.has_failed_for_child(job conveyor.jobs) returns boolean language sql immutable as $$
  select job.state = 'failed' and coalesce(
    job.failure_cause = 'child', job.claim = 0 and job.errors -> -1 ->> 'type' = 'ChildFailed', false)
$$;

-- The error of a parent that this child stops. Its `cause` is what went wrong at the bottom of the
-- flow, and is handed up unchanged, so a message does not grow with the depth.
create function conveyor.child_error(child_id bigint) returns jsonb language sql stable as $$
  select jsonb_build_object('type', 'ChildFailed', 'cause', coalesce(inherited, 'job ' || own),
                            'message', 'its child ' || coalesce(what || ' failed, because ' || inherited, own))
  from conveyor.jobs c, lateral (select concat(id, ' (', name, ')'), errors -> -1 offset 0) last (what, error),
  lateral (select case when conveyor.has_failed_for_child(c) then error ->> 'cause' end,
                  concat(what, case when failure_cause = 'expiry' then ' expired' when state = 'cancelled' then ' was cancelled' else concat(
                    ' failed', ': ' || (error ->> 'type'), ': ' || nullif(left(error ->> 'message', 2000), '')) end)
          ) told (inherited, own)
  where id = child_id
$$;

-- For jobs that an attempt has just given back, and whose rows the caller has locked. One that has been
-- superseded meanwhile is cancelled, and a parent whose child has been retried waits for it. So does a job
-- that is suspended with nothing else to wake it.
create function conveyor.hold_back(ids bigint[]) returns void language plpgsql as $$
begin
  update conveyor.jobs
  set state = case when superseded_by is null then 'waiting-children' else 'cancelled' end,
      finished_at = case when superseded_by is not null then statement_timestamp() end,
      run_at = case on_child_failure when 'steps' then statement_timestamp() else run_at end
  where id = any (ids) and (state in ('waiting', 'delayed') and case
    when superseded_by is not null then true
    when on_child_failure = 'steps' and run_at < '9000-01-01T00:00Z' then false
    else conveyor.must_wait_for_children(id, on_child_failure) end) is true;
end $$;

-- Gives each of these locked jobs the state that its children, or the jobs with its key, call for. A
-- parent that failed for a child revives with it, and one that has expired is left to end for that. Returns
-- the parents of those that it fails.
create function conveyor.judge_jobs(ids bigint[]) returns bigint[] language plpgsql as $$
declare
  above bigint[];
begin
  with judged as materialized (
    select ctid as location, state as was, culprit, ahead, case
      when culprit is not null then 'failed'
      when on_child_failure = 'steps' and state in ('waiting', 'delayed')
        then case when conveyor.has_children_to_collect(id) then 'waiting' else state end
      when ahead is not null or conveyor.must_wait_for_children(id, on_child_failure) then 'waiting-children'
      when run_at > statement_timestamp() then 'delayed' else 'waiting' end as verdict
    from conveyor.jobs j, lateral (
      select case when conveyor.fails_with_child(on_child_failure) then conveyor.child_in(id, '{failed,cancelled}')
                  when on_child_failure = 'steps' and state = 'failed' then conveyor.child_to_blame(id) end,
             case when dedup_key is not null and state = 'waiting-children' then conveyor.job_ahead(j) end
      offset 0) obstacles (culprit, ahead)
    where id = any (ids)
      and (state in ('waiting-children', 'waiting', 'delayed') and not conveyor.is_expired(state, expires_at)
           or conveyor.has_failed_for_child(j)) is true
  ), changed as (
    update conveyor.jobs p
    set state = verdict,
        run_at = case verdict when 'waiting' then statement_timestamp() else run_at end,  -- its wait starts now
        finished_at = case verdict when 'failed' then statement_timestamp() end,
        data = case when on_child_failure ^@ 'pass ' and verdict in ('waiting', 'delayed')
                    then conveyor.with_passed_result(id, on_child_failure, data) else data end,
        failure_cause = case verdict when 'failed' then 'child' end,
        errors = conveyor.with_error(errors, case verdict when 'failed' then conveyor.child_error(culprit) end)
    from judged where p.ctid = location and was <> verdict
    returning id, queue_name, parent_id, state
  ), marked as (  -- The job ahead must ask for a check when it ends. This request makes it do so.
    insert into conveyor.flow_checks (parent_id, queue_name, dedup_key, job_name, group_name)
    select first.* from judged, lateral (
      select id, queue_name, dedup_key, name, group_name from conveyor.jobs
      where id = ahead and is_key_shared is null offset 0) first
    where ahead is not null
  ), noted as (
    insert into conveyor.failed_parents select queue_name, id from changed where state = 'failed'
    on conflict do nothing)
  select array_remove(array_agg(parent_id), null) into above from changed
  where case when state = 'failed' then conveyor.wake(queue_name) is not null end;
  return above;
end $$;

-- Judges one batch of jobs, of any queue, and waits for no row. Returns the seconds until it
-- should be called again, or null if there was nothing to do.
create or replace function conveyor.advance_flows() returns float8 language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  batch constant integer := 2000;
  locked bigint[];
  key_checks conveyor.flow_checks[];
  effort integer := 0;
begin
  -- The limit comes after the locks, so a parent that a console has locked holds up no other.
  with taken as (
    delete from conveyor.flow_checks c where ctid = any (array(
      select ctid from conveyor.flow_checks n
      where exists (select from conveyor.jobs where id = n.parent_id for no key update skip locked)
         or not exists (select from conveyor.jobs where id = n.parent_id offset 0)
      order by parent_id limit batch for update skip locked))
    returning parent_id, dedup_key, c as request)
  select array_agg(distinct parent_id), array_agg(request) filter (where dedup_key is not null)
  into locked, key_checks from taken;
  if locked is null then
    return case when exists (select from conveyor.flow_checks) then 0.1 end;
  end if;
  perform set_config('conveyor_pg.unwatched', '', true);  -- these parents may be in other queues

  if key_checks is not null then
    update conveyor.jobs set is_key_shared = true
    where id = any (array(select parent_id from unnest(key_checks))) and finished_at is null and is_key_shared is null;
    insert into conveyor.flow_checks (parent_id)
    select distinct conveyor.next_in_line(queue_name, dedup_key, job_name, group_name)
    from (select distinct queue_name, dedup_key, job_name, group_name from unnest(key_checks)) keys;
  end if;

  -- A failure climbs many levels in one call. The rest is reached through the checks that it leaves.
  loop
    effort := effort + cardinality(locked) + 10;
    locked := conveyor.judge_jobs(locked);
    exit when (effort < batch and locked <> '{}') is not true;
    locked := array(select id from conveyor.jobs where id = any (locked) for no key update skip locked);
  end loop;
  return 0;
end $$;
comment on function conveyor.advance_flows() is 'conveyor-pg: anyone may run it';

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

-- Whether a new job's id is the lowest of its statement so far, so that the trigger below must fire for it.
-- A setting remembers that id. It is negative while there is only one such job, which allows a shortcut.
create function conveyor.opens_insert(id bigint) returns boolean language plpgsql as $$
declare
  lowest constant bigint := nullif(current_setting('conveyor_pg.lowest_id', true), '')::bigint;
begin
  if lowest between 0 and id then
    return false;
  end if;
  return set_config('conveyor_pg.lowest_id', case when lowest is null then -id else least(abs(lowest), id) end::text, true) <> ''
     and (abs(lowest) < id) is not true;
end $$;

-- Appends the tickets and the expiries of new jobs. It runs once for a statement, and finds that statement's
-- rows from the first one's id. A trigger with a transition table would slow the adds that need neither.
-- What it appends for other adds' rows does no harm.
create function conveyor.on_jobs_inserted() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_sort = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  is_alone constant boolean := current_setting('conveyor_pg.lowest_id') like '-%';
  forgotten constant text := set_config('conveyor_pg.lowest_id', '', true);  -- cheaper than PERFORM
  has_expiries boolean;
begin
  if is_alone and new.expires_at is null and new.state = 'waiting' and new.group_name::conveyor.label is not null then
    insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
    values (new.queue_name, new.group_name, new.name, new.priority, new.ordered, new.id);
    return null;
  end if;
  with lanes as (
    select queue_name, group_name, name, priority, ordered, min(id) filter (where state = 'waiting') as first_id,
           count(expires_at) as expiring
    from conveyor.jobs where id >= new.id and (group_name is not null or ordered or expires_at is not null) is true
    group by 1, 2, 3, 4, 5
  ), issued as (
    insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
    select queue_name, group_name, name, priority, ordered, first_id from lanes
    where case when conveyor.check_group(group_name, ordered) then group_name is not null and first_id is not null end
    order by first_id)
  select max(expiring) > 0 into has_expiries from lanes;
  if has_expiries then
    insert into conveyor.expiries
    select queue_name, expires_at, id, ordered or num_nonnulls(parent_id, dedup_key) > 0 from conveyor.jobs
    where id >= new.id and (expires_at is not null) is true;
  end if;
  return null;
end $$;
revoke execute on function conveyor.on_jobs_inserted() from public;
comment on function conveyor.on_jobs_inserted() is 'conveyor-pg: private';

create trigger inserted after insert on conveyor.jobs for each row
  when ((new.group_name is not null or new.ordered or new.expires_at is not null) and conveyor.opens_insert(new.id))
  execute function conveyor.on_jobs_inserted();

-- A worker's call looks for watchers once, and sets this if there are none.
create function conveyor.is_unwatched() returns boolean language sql stable
  return current_setting('conveyor_pg.unwatched', true) is not distinct from 'on';

create or replace function conveyor.on_job_changed() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  is_finished constant boolean := new.state in ('completed', 'failed', 'cancelled');
begin
  -- Finish what a hand-written UPDATE left undone. A BEFORE trigger would slow every claim.
  if new.state = 'waiting' and new.run_at > clock_timestamp() then
    update conveyor.jobs set state = 'delayed'
    where id = new.id and (state = 'waiting' and run_at = new.run_at) is true;
  elsif is_finished <> (new.finished_at is not null) then
    update conveyor.jobs set finished_at = case when is_finished then statement_timestamp() end, failure_cause = null
    where id = new.id and (state = new.state) is true;
  end if;

  if new.state in ('waiting', 'delayed') then
    perform conveyor.wake(new.queue_name);
    if new.superseded_by is not null or new.on_child_failure is not null and old.state = 'active' then
      perform conveyor.hold_back(array[new.id]);
    end if;
  elsif is_finished and new.is_key_shared and new.state <> old.state then
    perform conveyor.recheck_key(new);
  end if;
  if new.failure_cause = 'child' and old.state = 'active' then
    perform conveyor.reopen_steps(new);
  end if;
  if new.group_name is not null or old.group_name is not null or new.ordered then
    perform conveyor.follow_group_change(old, new);
  end if;
  if new.expires_at is not null or old.expires_at is not null then
    perform conveyor.follow_expiry_change(old, new);
  end if;
  if new.parent_id is not null and new.state <> old.state
     and (is_finished or old.state in ('completed', 'failed', 'cancelled')) then
    perform conveyor.recheck_parent(new.parent_id), conveyor.wake(new.queue_name);
  end if;

  if not conveyor.is_unwatched() and (new.state, new.progress) is distinct from (old.state, old.progress) then
    -- The channel's name is rewritten for each schema: see JOB_EVENTS_CHANNEL in _sql.py.
    perform pg_notify('conveyor_pg_bf36d0af0da5bf9522ffaae29c4ccb24', json_build_array(
      case new.state when old.state then 'progress' else new.state end, new.id, new.queue_name, new.name,
      new.attempt, case when octet_length(new.progress::text) <= 4000 then new.progress end)::text)
    from conveyor.watchers
    where queue_name = new.queue_name and expires_at > statement_timestamp()
      and (job_ids is null or new.id = any (job_ids))
    limit 1;
  end if;
  return null;
end $$;
revoke execute on function conveyor.on_job_changed() from public;
comment on function conveyor.on_job_changed() is 'conveyor-pg: private';

-- Nothing follows from a claim or from most completions, unless someone is watching, so they flip `quiet_toggle`.
-- The server parses a WHEN clause again for each statement, and a plainer condition would cost a fetch 7% more.
create constraint trigger changed after update on conveyor.jobs
  deferrable initially deferred for each row when (new.quiet_toggle = old.quiet_toggle)
  execute function conveyor.on_job_changed();

create or replace function conveyor.on_job_deleted() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  if old.dedup_key is not null then
    delete from conveyor.dedup_keys where ctid = any (array(
      select ctid from conveyor.dedup_keys
      where queue_name = old.queue_name and key = any (conveyor.keys_to_lock(old.dedup_key, old.group_name, true))
        and job_id = old.id for update skip locked));
  end if;
  if old.is_key_shared and old.finished_at is null then
    perform conveyor.recheck_key(old);
  end if;
  if old.group_name is not null then
    perform conveyor.follow_group_change(old, null);
  end if;
  if old.expires_at is not null then
    perform conveyor.follow_expiry_change(old, null);
  end if;
  if old.has_steps then
    delete from conveyor.steps where job_id = old.id;
  end if;
  if old.failure_cause = 'child' then
    delete from conveyor.failed_parents where ctid = any (array(
      select ctid from conveyor.failed_parents
      where (queue_name, job_id) = (old.queue_name, old.id) for update skip locked));
  end if;
  if old.state <> 'completed' and conveyor.is_needed_by(old.parent_id) then
    perform conveyor.recheck_parent(old.parent_id);
  end if;
  return null;
end $$;
revoke execute on function conveyor.on_job_deleted() from public;
comment on function conveyor.on_job_deleted() is 'conveyor-pg: private';

create trigger deleted after delete on conveyor.jobs for each row
  when (old.dedup_key is not null or old.parent_id is not null and old.state <> 'completed' or old.failure_cause = 'child'
        or old.state <> 'completed' and old.ordered or old.state = 'active' and old.group_name is not null
        or old.expires_at is not null or old.has_steps)
  execute function conveyor.on_job_deleted();

-- The jobs and all of their descendants.
create or replace function conveyor.with_descendants(ids bigint[]) returns bigint[] language sql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  with recursive tree (id) as (
    select unnest(ids)
    union
    select child.id from tree, lateral (select id from conveyor.jobs where parent_id = tree.id offset 0) child)
  select array_agg(id) from tree
$$;

create function conveyor.common_ids(ids bigint[], others bigint[]) returns bigint[] language sql immutable
  return case when ids = others then ids else array(select unnest(ids) intersect select unnest(others)) end;

-- Takes every lock that a change needs, in the order of an add: the keys of the jobs in `keyed`, and
-- then rows by id. A transaction of several adds has no order, so this also lets go of all that it has
-- taken, and tries again, well before the server would end either side for a deadlock.
create function conveyor.lock_jobs(ids bigint[], keyed bigint[] default '{}') returns void language plpgsql
set lock_timeout = '5s' as $$
declare
  give_up_at constant timestamptz := clock_timestamp() + current_setting('lock_timeout')::interval;
  first_in_line bigint[];
begin
  perform set_config('lock_timeout', ceil(date_part('epoch', current_setting('deadlock_timeout')::interval) * 250)::text, true);
  loop
    begin
      if keyed <> '{}' then
        insert into conveyor.dedup_keys (queue_name, key, job_id)
        select queue_name, key, max(id)
        from conveyor.jobs, unnest(conveyor.keys_to_lock(dedup_key, group_name, dedup_scope is not null)) key
        where id = any (keyed) group by 1, 2 order by 1, 2
        on conflict (queue_name, key) do update set job_id = excluded.job_id;
        first_in_line := array(
          select job_id from (select distinct queue_name, dedup_key, case when dedup_scope is null then name end as name, group_name
                              from conveyor.jobs where id = any (keyed)) keys,
                             conveyor.jobs_in_line(queue_name, dedup_key, name, group_name));
      end if;
      perform from conveyor.jobs where id = any (ids || first_in_line) order by id for no key update;
      return;
    exception when lock_not_available then
      if clock_timestamp() > give_up_at then
        raise lock_not_available using message = 'an open transaction has kept one of these jobs locked for 5 s';
      end if;
      perform pg_sleep(0.02);
    end;
  end loop;
end $$;

create function conveyor.unfinished_among(ids bigint[]) returns bigint[] language sql stable
set enable_seqscan = off set jit = off
  return array(select id from conveyor.jobs where id = any (ids)
                                              and (state not in ('completed', 'failed', 'cancelled')) is true);

-- A running job is only asked: it stays active until its handler returns.
create or replace function conveyor.cancel_jobs(ids bigint[]) returns integer language plpgsql
set lock_timeout = '5s' set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  reached constant bigint[] := conveyor.unfinished_among(conveyor.with_descendants(conveyor.unfinished_among(ids)));
  changed bigint[];
  stepping bigint[];
  asked integer;  -- It is counted only so that the notifications are sent.
begin
  perform conveyor.lock_jobs(reached);
  with cancelled as (
    update conveyor.jobs
    set state = case state when 'active' then 'active' else 'cancelled' end,
        finished_at = case when state <> 'active' then statement_timestamp() end,
        cancel_requested = case when state = 'active' then true end
    where id = any (reached) and (state not in ('completed', 'failed', 'cancelled')) is true
    returning id, state, queue_name, on_child_failure)
  select array_agg(id), array_agg(id) filter (where on_child_failure = 'steps'),
         count(case when state = 'active' then pg_notify('conveyor', 'cancel:' || queue_name)::text end)
  into changed, stepping, asked from cancelled;
  if stepping is not null then  -- A step may have added children while this call waited for its locks.
    perform conveyor.cancel_jobs(array_agg(id))
    from (select unnest(conveyor.unfinished_among(conveyor.child_ids(parent))) from unnest(stepping) parent
          except select unnest(reached)) missed (id)
    having count(*) > 0;
  end if;
  return cardinality(conveyor.common_ids(ids, changed));
end $$;

-- Whether a parent is running, or has steps that would read its children's results in a replay.
create function conveyor.may_read_results(parent bigint) returns boolean language plpgsql stable as $$
begin
  return parent is not null and exists (
    select from conveyor.jobs
    where id = parent and (state = 'active' or state <> 'completed' and on_child_failure = 'steps') is true);
end $$;

create function conveyor.may_restart(job conveyor.jobs, with_completed boolean) returns boolean language sql stable as $$
  select job.superseded_by is null and (job.state in ('failed', 'cancelled') or with_completed and job.state = 'completed'
    and not conveyor.may_read_results(job.parent_id))
$$;

-- A retry keeps a time that is still to come, unless that was a backoff, a snooze or a step's wait.
create function conveyor.keeps_its_time(job conveyor.jobs) returns boolean language sql immutable as $$
  select job.claim = 0 or job.state <> 'cancelled'
$$;

-- The jobs that a retry of `ids` reaches, those of them that have a dedup_key, and the parents that it may hold back.
create function conveyor.jobs_to_restart(
  ids bigint[], with_completed boolean default false, out chosen bigint[], out keyed bigint[], out parents bigint[]
) language plpgsql stable set enable_seqscan = off set enable_bitmapscan = off
set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  with recursive stopped as (
    select id, claim, finished_at, on_child_failure, parent_id, dedup_key is not null as has_key from conveyor.jobs j
    where id = any (ids) and conveyor.may_restart(j, with_completed) is true
    union
    select child.* from stopped, lateral (
      select each.* from unnest('{failed,cancelled}'::text[]) ending, lateral (
        select id, claim, finished_at, on_child_failure, parent_id, dedup_key is not null from conveyor.jobs
        where parent_id = stopped.id and state = ending offset 0) each
      where conveyor.fails_with_child(stopped.on_child_failure)
         or ending = 'cancelled' and (stopped.claim = 0 or each.finished_at >= stopped.finished_at)
      union all
      select each.* from unnest(case stopped.on_child_failure when 'steps' then conveyor.children_to_restart(stopped.id) end) wanted,
      lateral (select id, claim, finished_at, on_child_failure, parent_id, dedup_key is not null from conveyor.jobs
               where id = wanted offset 0) each) child
    where stopped.on_child_failure is not null
  ), above (id) as (  -- their parents, and further up for as long as those failed for a child
    select parent_id from stopped
    union
    select (select parent_id from conveyor.jobs j where id = above.id and conveyor.has_failed_for_child(j) is true)
    from above where id is not null)
  select array_agg(id), array_agg(id) filter (where has_key), array(select id from above where id is not null)
  into chosen, keyed, parents from stopped;
end $$;

-- Failed or cancelled jobs start again with all of their attempts, unless they have been superseded. So
-- do the descendants that would stop a parent, and those that were cancelled with it. An expiry that
-- has passed is dropped. A completed job loses its result, progress and steps. Returns every job that it has changed.
create function conveyor.restart_with_flows(ids bigint[], with_completed boolean default false) returns bigint[] language plpgsql
set lock_timeout = '5s' set enable_seqscan = off set enable_bitmapscan = off
set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  chosen bigint[];
  keyed bigint[];
  parents bigint[];
  held_back bigint[];
  to_check bigint[];
  stepped bigint[];
begin
  select * into chosen, keyed, parents from conveyor.jobs_to_restart(ids, with_completed);
  -- A parent that is running is locked too, so that it sees this change if its attempt gives it back.
  perform conveyor.lock_jobs(chosen || parents, keyed);
  if with_completed then
    stepped := array(select id from conveyor.jobs j
                     where id = any (chosen) and (has_steps and state = 'completed' and conveyor.may_restart(j, true)) is true);
  end if;
  perform conveyor.set_endings_aside(array(
    select ctid from conveyor.jobs j where id = any (chosen) and conveyor.may_restart(j, with_completed) is true
    union
    select ctid from conveyor.jobs j where id = any (parents) and conveyor.has_failed_for_child(j) is true), 100);

  with restarted as (
    update conveyor.jobs j
    set state = case when dedup_key is null and (on_child_failure is null or on_child_failure = 'steps' and failure_cause is distinct from 'child')
                     then 'waiting' else 'waiting-children' end,
        attempt = 0, stalls = 0, finished_at = null, failure_cause = null, cancel_requested = null,
        result = case when state <> 'completed' then result end, progress = case when state <> 'completed' then progress end,
        started_at = case when state <> 'completed' then started_at end,
        logs = case state when 'completed' then logs || '"(It completed here, and was then retried.)"' else logs end,
        run_at = greatest(statement_timestamp(), case when conveyor.keeps_its_time(j) then run_at end),
        is_key_shared = case when dedup_key is not null then true end,
        expires_at = case when expires_at > statement_timestamp() then expires_at end
    where id = any (chosen) and conveyor.may_restart(j, with_completed) is true
    returning id, state)
  select array_agg(id), array_agg(id) filter (where state = 'waiting-children') into chosen, to_check from restarted;
  if stepped <> '{}' then
    perform conveyor.forget_steps(stepped);
  end if;
  with held as (  -- in this commit, so that no caller sees the old failure after its retry
    update conveyor.jobs j set state = 'waiting-children', finished_at = null, failure_cause = null,
      expires_at = case when state <> 'failed' or expires_at > statement_timestamp() then expires_at end
    where id = any (parents)
      and (state in ('waiting', 'delayed') and on_child_failure is distinct from 'steps' or conveyor.has_failed_for_child(j)) is true
    returning id)
  select array_agg(id) into held_back from held;
  insert into conveyor.flow_checks (parent_id) select unnest(to_check || held_back);
  perform conveyor.wake(queue_name) from conveyor.jobs where id = any (to_check || held_back);
  return coalesce(chosen || held_back, '{}');
end $$;

create or replace function conveyor.restart_jobs(ids bigint[]) returns integer language sql as $$
  select cardinality(conveyor.common_ids(ids, conveyor.restart_with_flows(ids)))
$$;

-- Those of the jobs that are in one of `states`, and that an action may take.
--   remove: any that no parent needs.
--   clean:  the same, less a flow that still has work, and a job whose dedup_window is open.
--   purge:  those of which nothing has started, themselves or below.
create function conveyor.removable_jobs(ids bigint[], states text[], action text) returns bigint[] language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  chosen bigint[];
  parents bigint[];
begin
  select coalesce(array_agg(id order by id), '{}'), array_agg(id) filter (where on_child_failure is not null)
  into chosen, parents from conveyor.jobs
  where id = any (ids) and (state = any (states) and case
    when action = 'purge' then claim = 0
    when action = 'clean' and dedup_until > statement_timestamp() then false
    else parent_id is null or not conveyor.is_needed_by(parent_id) end) is true;
  if parents is null or action = 'remove' then
    return chosen;
  end if;
  return array(
    with recursive busy (id) as (  -- the descendants that are in the way, and all that are above them
      select id from conveyor.jobs
      where id = any (array(select unnest(conveyor.with_descendants(parents))))
        and case action when 'purge' then claim > 0 else finished_at is null end
      union
      select (select parent_id from conveyor.jobs where id = busy.id) from busy where id is not null)
    select unnest(chosen) except select id from busy order by 1);
end $$;

-- Deletes the removable jobs, each with its descendants, but leaves any that is running. A job that a
-- parent needs is cancelled instead, so that the parent learns of it. Returns every job reached.
create function conveyor.remove_with_flows(ids bigint[], states text[], action text) returns bigint[] language plpgsql
set lock_timeout = '5s' set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  seen constant bigint[] := conveyor.removable_jobs(ids, states, action);
  reached bigint[] := conveyor.with_descendants(seen);
  chosen bigint[];
  needed bigint[] := '{}';
  doomed bigint[];
begin
  perform conveyor.lock_jobs(reached);
  chosen := conveyor.removable_jobs(seen, states, action);
  if chosen <> seen then
    reached := conveyor.with_descendants(chosen);
  end if;
  if action = 'purge' then
    needed := array(select id from conveyor.jobs
                    where id = any (chosen) and (parent_id is not null and conveyor.is_needed_by(parent_id)) is true);
  end if;
  doomed := case when needed = '{}' then reached
                 else conveyor.with_descendants(array(select unnest(chosen) except select unnest(needed))) end;
  perform conveyor.set_endings_aside(array(select ctid from conveyor.jobs where id = any (doomed)), 100);
  delete from conveyor.jobs where id = any (doomed) and (state <> 'active') is true;
  perform conveyor.cancel_jobs(needed) where needed <> '{}';
  return coalesce(reached, '{}');
end $$;

-- Only release 0.1 calls these two.
create or replace function conveyor.remove_jobs(ids bigint[], states text[], if_finished boolean) returns integer language sql as $$
  select cardinality(conveyor.common_ids(
    ids, conveyor.remove_with_flows(ids, states, case when if_finished then 'clean' else 'remove' end)))
$$;

create or replace function conveyor.purge_jobs(ids bigint[]) returns integer language sql as $$
  select cardinality(conveyor.common_ids(ids, conveyor.remove_with_flows(ids, '{waiting,delayed,waiting-children}', 'purge')))
$$;

-- The waits that a job is suspended for. A job that is delayed for a retry has none. This and count_steps run as
-- their owner, so that any role can have a job explained. Neither reads a result.
create function conveyor.awaited_steps(job bigint) returns table (kind text, name text, due_at timestamptz)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  return query
    select w.kind::text, w.name::text, w.due_at from conveyor.jobs j, lateral (
      select s.kind, s.name, s.due_at, min(s.due_at) over () as first_due_at from conveyor.steps s
      where s.job_id = job and s.awaited_by = j.claim and s.finished_at is null) w
    where j.id = job and (j.has_steps and (j.state = 'waiting-children'
      or j.state = 'delayed' and j.run_at > statement_timestamp()
         and j.run_at = coalesce(first_due_at, '9000-01-01T00:00Z'))) is true;
end $$;
comment on function conveyor.awaited_steps(bigint) is 'conveyor-pg: anyone may run it';

-- How many of a job's functions have stored a result, and which did so last.
create function conveyor.count_steps(job bigint, out finished bigint, out latest text)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  select count(*) over (), name into finished, latest from conveyor.steps
  where (job_id, kind) = (job, 'run') order by created_at desc limit 1;
end $$;
comment on function conveyor.count_steps(bigint) is 'conveyor-pg: anyone may run it';

-- Whether a job's last attempt ran a step and went on to wait, which for a canary is as good as completing.
create function conveyor.has_worked_up_to_a_wait(job bigint) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
begin
  return exists (select from conveyor.awaited_steps(job)) and exists (
    select from conveyor.steps
    where (job_id, kind) = (job, 'run') and created_at >= (select started_at from conveyor.jobs where id = job));
end $$;
comment on function conveyor.has_worked_up_to_a_wait(bigint) is 'conveyor-pg: anyone may run it';

-- The first few waits of each kind, for explain_job.
create function conveyor.explain_waits(job bigint) returns table (obstacle text, sentence text) language sql stable as $$
  select kind, case
    when place > 5 then format('It has %s more such waits.', total - 5)
    when kind = 'sleep' then format('It is sleeping in the step %s for another %s.', to_json(name), remaining)
    when kind = 'children' then format('It is waiting for the children of the step %s.', to_json(name))
    else format('It is waiting for the signal %s, %s.', to_json(name),
                coalesce('which times out in ' || remaining, 'with no timeout')) end
  from (select kind, name, date_trunc('second', due_at - least(due_at, statement_timestamp())) as remaining,
               row_number() over (partition by kind order by due_at, name) as place, count(*) over (partition by kind) as total
        from conveyor.awaited_steps(job) where kind <> 'children' or (select state = 'delayed' from conveyor.jobs where id = job)) waits
  where place <= 6 order by kind, place
$$;

-- Makes a suspended job's sleeps end now, or its waits for signals time out, and wakes it. A null `step` means
-- all of that kind. A wait that has no timeout is left. Returns whether there was any.
create function conveyor.end_waits(job bigint, its_kind text, step text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  its_claim bigint;
begin
  select claim into its_claim from conveyor.jobs
  where id = job and (state in ('delayed', 'waiting', 'waiting-children')) is true for no key update;
  update conveyor.steps set due_at = least(due_at, statement_timestamp())
  where (job_id, kind) = (job, its_kind) and (name <> step) is not true
    and awaited_by = its_claim and finished_at is null and due_at is not null;
  if not found then
    return false;
  end if;
  update conveyor.jobs set state = case state when 'delayed' then 'waiting' else state end, run_at = statement_timestamp()
  where id = job;
  return true;
end $$;
revoke execute on function conveyor.end_waits(bigint,text,text) from public;
comment on function conveyor.end_waits(bigint,text,text) is 'conveyor-pg: private';

-- A job that is suspended would only be suspended again, so its sleeps are ended. One that has none is left alone.
create function conveyor.promote_job(queue text, job bigint) returns boolean language plpgsql
set enable_seqscan = off set jit = off as $$
begin
  perform from conveyor.jobs where id = job and (queue_name = queue and state = 'delayed') is true for no key update;
  if not found then
    return false;
  elsif exists (select from conveyor.awaited_steps(job)) then
    return conveyor.end_waits(job, 'sleep', null);
  end if;
  update conveyor.jobs set state = 'waiting', run_at = statement_timestamp() where id = job;
  return true;
end $$;

-- The caller has locked these jobs, and none is running. Their signals go too: an approval of the old run's
-- work must not approve the new run's, and each name is then free to be sent again.
create function conveyor.forget_steps(ids bigint[]) returns void language plpgsql
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  perform conveyor.disown_step_children(ids);
  delete from conveyor.steps where job_id = any (ids);
end $$;
revoke execute on function conveyor.forget_steps(bigint[]) from public;
comment on function conveyor.forget_steps(bigint[]) is 'conveyor-pg: private';

-- As restart_with_flows. The jobs, and the descendants that start again with them, lose their steps. Their parents do not.
-- It also returns the children that they have disowned, so that a later batch does not restart those.
create function conveyor.restart_afresh(ids bigint[], with_completed boolean default false) returns bigint[] language plpgsql as $$
declare
  changed constant bigint[] := conveyor.restart_with_flows(ids, with_completed);
  below constant bigint[] := conveyor.with_descendants(ids);
begin
  perform conveyor.forget_steps(conveyor.common_ids(changed, below));
  return changed || array(select unnest(below) except select unnest(conveyor.with_descendants(ids)));
end $$;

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

-- The fields `wanted` of the first jobs in `ids`, as many as fit in `max_bytes`, and always the first job
-- if `at_least_one`. Any other field comes along if it is tiny, and is otherwise named in `left_out`.
-- A stored size says little of a compressed value, so the text itself is counted.
create function conveyor.read_payloads(ids bigint[], wanted text[], max_bytes integer, at_least_one boolean)
returns table (job_id bigint, data text, result text, errors text, progress text, logs text, left_out text[])
language plpgsql stable set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  room bigint := max_bytes;
begin
  foreach job_id in array coalesce(ids, '{}') loop
    select case when 'data' <> all (unsent) then j.data::text end, case when 'result' <> all (unsent) then j.result::text end,
           case when 'errors' <> all (unsent) then j.errors::text end,
           case when 'progress' <> all (unsent) then j.progress::text end,
           case when 'logs' <> all (unsent) then j.logs::text end, unsent
    into data, result, errors, progress, logs, left_out
    from conveyor.jobs j, lateral (
      select array(select field from (values ('data', j.data), ('result', j.result), ('errors', j.errors),
                                             ('progress', j.progress), ('logs', j.logs)) fields (field, value)
                   where field <> all (wanted) and (pg_column_size(value) > 256 or pg_column_compression(value) is not null))
      offset 0) large (unsent)
    where id = job_id;
    -- The constant stands for the rest of the job.
    room := room - 500 - coalesce(octet_length(data), 0) - coalesce(octet_length(result), 0)
            - coalesce(octet_length(errors), 0) - coalesce(octet_length(progress), 0) - coalesce(octet_length(logs), 0);
    exit when room < 0 and not at_least_one;
    return next;
    exit when room < 0;
    at_least_one := false;
  end loop;
end $$;

-- A parent's children, in the order added.
create function conveyor.child_ids(parent bigint) returns bigint[] language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return array(select id from (select id from conveyor.jobs where parent_id = parent offset 0) children order by id);
end $$;

-- For each parent and state that has any: how many children, up to `most`, and the first few of them.
create function conveyor.children_by_state(parents bigint[], states text[], shown integer, most integer)
returns table (parent bigint, its_state text, total bigint, ids bigint[]) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return query
    select above, wanted, counted.children, array(
      select id from (select id from conveyor.jobs where parent_id = above and state = wanted limit 500) any_few
      order by id limit shown)
    from unnest(parents) above, unnest(states) wanted, lateral (
      select count(*) from (select from conveyor.jobs where parent_id = above and state = wanted limit most) each
    ) counted (children)
    where counted.children > 0;
end $$;

-- `given` has a schedule's columns, and `upcoming`, its first tick after now. Saving the same timing again
-- keeps the schedule's place, and for the same name its count of runs. One that has ended goes on from
-- `upcoming`, as the given next_run_at may be a tick that it has already fired.
create function conveyor.save_schedule(queue text, given jsonb, in_set text, may_replace boolean, has_key boolean)
returns setof conveyor.schedules language plpgsql as $$
begin
  return query
    insert into conveyor.schedules as saved
    select * from jsonb_populate_record(null::conveyor.schedules,
      given || jsonb_build_object('queue_name', queue, 'runs', 0, 'set_name', in_set))
    on conflict (queue_name, key) do update
    set (job, cron, tz, every, start_at, end_at, max_runs, overlap, set_name, runs, next_run_at) = (
      select excluded.job, excluded.cron, excluded.tz, excluded.every, excluded.start_at, excluded.end_at,
             excluded.max_runs, excluded.overlap, in_set, kept.runs,
             case when (kept.runs >= excluded.max_runs or following > excluded.end_at) is not true then following end
      from (select (saved.cron, saved.tz, saved.every, saved.start_at)
                   is not distinct from (excluded.cron, excluded.tz, excluded.every, excluded.start_at)) s (is_same),
      lateral (select case when is_same and saved.job -> 'name' = excluded.job -> 'name' then saved.runs else 0 end as runs,
                      case when is_same then coalesce(saved.next_run_at, (given ->> 'upcoming')::timestamptz)
                           else excluded.next_run_at end as following) kept)
    -- One group's schedule replaces another's only if the caller has named its key.
    where may_replace and (has_key or not saved.job ? 'groups' or saved.job -> 'groups' = excluded.job -> 'groups')
    returning saved.*;
  perform pg_notify('conveyor', 'schedules:' || queue) where found;
end $$;

-- Makes the array `given` the whole of a set, unless a higher version has declared that set. Returns the
-- highest version. The lock on the set's row makes callers take turns.
create function conveyor.set_schedules(queue text, wanted text, its_version bigint, given jsonb) returns bigint
language plpgsql set enable_seqscan = off set jit = off as $$
declare
  latest bigint;
begin
  insert into conveyor.schedule_sets as sets values (queue, wanted, its_version)
  on conflict (queue_name, name) do update set version = greatest(sets.version, its_version)
  returning version into latest;
  if its_version < latest then
    return latest;
  end if;
  perform conveyor.save_schedule(queue, one, wanted, true, true)
  from (select one from jsonb_array_elements(given) one order by one ->> 'key') sorted;
  delete from conveyor.schedules where array[queue_name::text, set_name] = array[queue, wanted] and set_name is not null
    and key not in (select one ->> 'key' from jsonb_array_elements(given) one);
  return latest;
end $$;

-- Whether a schedule's due tick would add a job now. It adds none while the last tick's job still
-- waits under the same name, so a pause or an outage leaves one run waiting. Without overlap, it adds
-- none until that job has finished. A job that has expired counts as finished. After the schedule's end it
-- adds none either, unless it is on time, as a tick at the very end is.
create function conveyor.tick_adds_job(s conveyor.schedules) returns boolean
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
  return (s.end_at is null or statement_timestamp() <= greatest(s.end_at, s.next_run_at + least('1 s', s.every)))
    and not exists (select from conveyor.jobs
                    where id = s.last_job_id and ((state = 'waiting' and name = s.job ->> 'name'
                                                   or not s.overlap and finished_at is null)
                                                  and not conveyor.is_expired(state, expires_at)) is true);
end $$;

-- A page of a queue's due schedules, oldest first, from just after the given one.
create function conveyor.due_schedules(queue text, after_time timestamptz, after_key text, most integer)
returns setof conveyor.schedules language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
  return query
    select * from conveyor.schedules
    where queue_name = queue and next_run_at <= statement_timestamp()
      and (next_run_at, key) > (coalesce(after_time, '-infinity'), coalesce(after_key, ''))
    order by next_run_at, key limit most;
end $$;

-- `ticks` is [{key, due_at, next_run_at}]. Returns how many schedules moved on.
create or replace function conveyor.fire_schedules(queue text, ticks jsonb) returns integer
language plpgsql set enable_seqscan = off set jit = off as $$
declare
  tick record;
  due conveyor.schedules;
  moved integer := 0;
begin
  for tick in select * from jsonb_to_recordset(ticks) t (key text, due_at timestamptz, next_run_at timestamptz) loop
    select * into due from conveyor.schedules
    where (queue_name, key) = (queue, tick.key) and (next_run_at = tick.due_at) is true
    for no key update skip locked;
    continue when not found;
    if conveyor.tick_adds_job(due) then
      due.last_job_id := (conveyor.insert_jobs(
        queue, jsonb_build_array(due.job || jsonb_build_object('run_at', due.next_run_at))))[1];
      due.runs := due.runs + 1;
    end if;
    update conveyor.schedules
    set runs = due.runs, last_job_id = due.last_job_id,
        next_run_at = case when (due.runs >= max_runs or tick.next_run_at > end_at) is not true
                           then tick.next_run_at end
    where (queue_name, key) = (queue, due.key);
    moved := moved + 1;
  end loop;
  return moved;
end $$;

-- Whether a worker may take a job, its name apart. A worker of an earlier release steps over jobs
-- with options that it would not honour, and leaves them for a newer one.
create function conveyor.may_take(who conveyor.claimant, job conveyor.jobs) returns boolean language sql as $$
  select (job.min_revision > who.revision) is not true and (job.expires_at is null or job.expires_at > clock_timestamp())
     and not (who.skips_last_stalls and job.stalls > 0 and job.stalls >= job.max_stalls - 1)
     and (who.is_filling and job.attempt >= greatest(1, job.max_attempts - 1)) is not true
$$;

create function conveyor.is_held_for(who conveyor.claimant, name text) returns boolean language sql stable as $$
  select name = any (who.held) or '__all__' = any (who.held) or who.has_more_held and conveyor.is_held(who.queue, name)
$$;

create function conveyor.takes_name(who conveyor.claimant, name text) returns boolean language sql stable as $$
  select (who.handled is null or name = any (who.handled)) and not conveyor.is_held_for(who, name)
$$;

-- Finds every head, with one probe of jobs_by_name for each name. A name whose waiting jobs all have
-- a group gets a head with no priority.
create or replace function conveyor.waiting_heads(queue text) returns setof conveyor.head language sql stable as $$
  with recursive heads as (
    (select priority, id, name::text, group_name from conveyor.jobs j
     where queue_name = queue and state = 'waiting' order by j.name, num_nonnulls(group_name), priority, id limit 1)
    union all
    select following.* from heads, lateral (
      select priority, id, name::text, group_name from conveyor.jobs j
      where queue_name = queue and state = 'waiting' and j.name > heads.name
      order by j.name, num_nonnulls(group_name), priority, id limit 1) following)
  select case when group_name is null then priority end, id, name, null::integer from heads
$$;

-- The heads that may run, best first. The anti-join with the pause table runs over names, and never
-- over a held backlog. `gated` names are left out too, as admission.sql deals with them.
create or replace function conveyor.runnable_heads(queue text, handled text[], gated text[]) returns conveyor.head[]
language plpgsql as $$
begin
  return array(
    select h from conveyor.waiting_heads(queue) h
    where h.priority is not null and h.name not in (select * from conveyor.held_names(queue))
      and h.name not in (select unnest(gated)) and (handled is null or h.name in (select unnest(handled)))
    order by h.priority, h.id);
end $$;

-- Whether any waiting job has a name that the worker may take, or null if the queue has many names. It finds
-- each name from its last job, as dead entries lie before the first.
create function conveyor.has_runnable_name(who conveyor.claimant, gated text[]) returns boolean language plpgsql as $$
declare
  few constant integer := 16;
begin
  return (
    with recursive names (name) as (
      (select name::text from conveyor.jobs j where queue_name = who.queue and state = 'waiting'
       order by j.name desc, num_nonnulls(group_name) desc, priority desc, id desc limit 1)
      union all
      select earlier.* from names, lateral (
        select name::text from conveyor.jobs j where queue_name = who.queue and state = 'waiting' and j.name < names.name
        order by j.name desc, num_nonnulls(group_name) desc, priority desc, id desc limit 1) earlier)
    select case when count(*) < few then bool_or(conveyor.takes_name(who, name) and name <> all (gated)) is true end
    from (select name from names limit few) some_names);
end $$;

-- Where a job stands among those of its priority, lowest first. In a head or a candidate, this is its `id`.
create function conveyor.place_for(who conveyor.claimant, id bigint) returns bigint language sql immutable
  return case when who.is_lifo then -id else id end;

-- The job of the same name that follows a head, in the worker's order.
create function conveyor.head_after(who conveyor.claimant, last conveyor.head) returns table (priority integer, id bigint)
language sql stable as $$
  (select priority, id from conveyor.jobs
   where not who.is_lifo and (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', last.name, 0)
     and (priority, id) > (last.priority, last.id)
   order by priority, id limit 1)
  union all
  (select newest.priority, -newest.id
   from (select last.priority, -last.id
         union all
         (select priority, 9223372036854775807 from conveyor.jobs
          where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', last.name, 0)
            and priority > last.priority
          order by priority, id limit 1)) levels (level, below),
   lateral (select priority, id from conveyor.jobs
            where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', last.name, 0)
              and priority >= level and priority <= level and id < below
            order by priority desc, id desc limit 1) newest
   where who.is_lifo limit 1)
$$;

-- The first job of a head's name that has not expired. Jobs tend to expire in the order that they were added,
-- so it finds the end of a long run of them by bisection. Any that it misses are found once the run is cancelled.
create function conveyor.live_head(queue text, inout head conveyor.head) language plpgsql stable as $$
declare
  few constant integer := 100;
  job record;
  seen integer;
  low bigint;
  high bigint;
  live bigint;
begin
  for level in 1 .. 20 loop
    seen := 0;
    for job in
      select priority, id, expires_at from conveyor.jobs
      where (queue_name, state, name, num_nonnulls(group_name)) = (queue, 'waiting', head.name, 0)
        and (priority, id) >= (head.priority, head.id)
      order by priority, id limit few
    loop
      head := (job.priority, job.id, head.name, head.room);
      if not conveyor.is_expired('waiting', job.expires_at) then
        return;
      end if;
      seen := seen + 1;
    end loop;
    exit when seen < few;
    low := head.id;
    high := (select max(id) from conveyor.jobs) + 1;
    while high - low > 1 loop
      select id, expires_at into job from conveyor.jobs
      where (queue_name, state, name, num_nonnulls(group_name)) = (queue, 'waiting', head.name, 0)
        and priority >= head.priority and priority <= head.priority and id >= low + (high - low) / 2
      order by priority, id limit 1;
      if conveyor.is_expired('waiting', job.expires_at) then
        low := job.id;
      else
        high := low + (high - low) / 2;
        live := coalesce(job.id, live);
      end if;
    end loop;
    head.id := coalesce(live, 9223372036854775807);
    if live is not null then
      return;
    end if;
  end loop;
  head := null;
end $$;

-- Merges the names lazily: take the best head, put that name's next job in its sorted place, and
-- repeat until enough are locked. It locks only what it returns.
create function conveyor.lock_by_name(who conveyor.claimant, heads conveyor.head[], wanted integer, taken tid[])
returns tid[] language plpgsql as $$
declare
  most_steps integer;
begin
  if conveyor.has_expired_backlog() then
    heads := array(select live from unnest(heads) head, conveyor.live_head(who.queue, head) live where live.id is not null order by 1);
    most_steps := 2 * wanted + 500;
  end if;
  if who.is_lifo then
    heads := array(
      select (newest.priority, newest.id, name, room)::conveyor.head from unnest(heads) oldest,
      conveyor.head_after(who, (oldest.priority, -9223372036854775807, name, room)::conveyor.head) newest order by 1);
  elsif cardinality(heads) = 1 and most_steps is null then  -- There is nothing to merge.
    return array(
      select ctid from conveyor.jobs j
      where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', (heads[1]).name, 0)
        and (priority, id) >= ((heads[1]).priority, (heads[1]).id) and (conveyor.may_take(who, j) and ctid <> all (taken)) is true
      order by priority, id limit least(wanted, (heads[1]).room) for update skip locked);
  end if;
  return array(
    with recursive merged (rest, last_locked) as (
      select heads, null::tid
      union all
      select coalesce((
        select rest[2:width_bucket(successor, rest)] || successor || rest[width_bucket(successor, rest) + 1:]
        from (select (priority, id, (rest[1]).name, (rest[1]).room - (locked.ctid is not null)::integer)::conveyor.head
              from conveyor.head_after(who, rest[1]) limit 1) following (successor)
        where (successor).room is distinct from 0
      ), rest[2:]), locked.ctid
      from merged left join lateral (
        select ctid from conveyor.jobs j
        where id = abs((rest[1]).id) and (state = 'waiting' and queue_name = who.queue and name = (rest[1]).name
                                          and group_name is null and conveyor.may_take(who, j) and ctid <> all (taken)) is true
        for update skip locked) locked on true
      where cardinality(rest) > 0)
    select last_locked from (select last_locked from merged limit most_steps) steps where last_locked is not null limit wanted);
end $$;

-- For a claim of one name alone, which jobs_by_name has in order.
create function conveyor.lock_of_name(
  who conveyor.claimant, slots integer, last_priority integer, last_id bigint, reach bigint default null
) returns tid[] language plpgsql as $$
declare
  wanted constant text := who.handled[1];
  taken tid[] := '{}';
begin
  if last_id is not null then
    taken := array(
      select ctid from conveyor.jobs j
      where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', wanted, 0)
        and priority >= last_priority and priority <= last_priority and conveyor.may_take(who, j)
        and id > last_id and id <= coalesce(last_id + reach, 9223372036854775807)
        and (select id from conveyor.jobs
             where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', wanted, 0)
               and priority < last_priority
             order by priority, id limit 1) is null
      order by priority, id limit slots for update skip locked);
  end if;
  if cardinality(taken) < slots and reach is not null then
    return conveyor.lock_of_name(who, slots, last_priority, last_id);
  elsif cardinality(taken) < slots then
    taken := taken || array(
      select ctid from conveyor.jobs j
      where (queue_name, state, name, num_nonnulls(group_name)) = (who.queue, 'waiting', wanted, 0)
        and (conveyor.may_take(who, j) and ctid <> all (taken)) is true
      order by priority, id limit slots - cardinality(taken) for update skip locked);
  end if;
  return taken;
end $$;

-- Reads a bounded stretch of jobs_ungrouped, from just after one key and up to a priority, and locks
-- the jobs that the worker may take.
create function conveyor.lock_stretch(
  who conveyor.claimant, gated text[], after_priority integer, after_id bigint, worst_priority integer,
  wanted integer, taken tid[]
) returns tid[] language plpgsql as $$
begin
  return array(
    select locked.ctid
    from (select ctid, name from conveyor.jobs
          where queue_name = who.queue and state = 'waiting' and group_name is null
            and (priority, id) > (after_priority, after_id) and priority <= worst_priority
          order by priority, id limit wanted + least(100 * wanted, 5000)) candidate,
    lateral (select ctid from conveyor.jobs j
             where ctid = candidate.ctid
               and (state = 'waiting' and queue_name = who.queue and name = candidate.name
                    and group_name is null and conveyor.may_take(who, j) and ctid <> all (taken)) is true
             for update skip locked) locked
    where candidate.name not in (select unnest(who.held || gated))
      and (who.handled is null or candidate.name = any (who.handled))
      and not (who.has_more_held and conveyor.is_held(who.queue, candidate.name))
    limit wanted);
end $$;

-- The first waiting job of a better priority, if there is one.
create function conveyor.first_before(queue text, worse bigint) returns table (priority integer)
language sql stable as $$
  select priority from conveyor.jobs
  where queue_name = queue and state = 'waiting' and group_name is null and priority < worse
  order by priority, id limit 1
$$;

-- Whether the worker could take a job of a better priority. The answer is exact if there are few such
-- jobs, or few names. With many of both it looks only at the two ends, where new jobs arrive, and
-- leaves any that has come back in between for the next claim from the head.
create function conveyor.can_take_better(who conveyor.claimant, gated text[], worse integer) returns boolean
language plpgsql as $$
declare
  few constant integer := 32;
  seen integer;
  is_found boolean;
begin
  select count(*), bool_or(conveyor.takes_name(who, name) and name <> all (gated)) into seen, is_found
  from (select name from conveyor.jobs
        where queue_name = who.queue and state = 'waiting' and group_name is null and priority < worse
        order by priority, id limit few) oldest;
  if is_found is not true and seen = few then
    select count(*), bool_or(priority < worse and conveyor.takes_name(who, name) and name <> all (gated))
    into seen, is_found from (select * from conveyor.waiting_heads(who.queue) limit few) heads;
  end if;
  if is_found is not true and seen = few then
    select bool_or(conveyor.takes_name(who, name) and name <> all (gated)) into is_found
    from (select name from conveyor.jobs
          where queue_name = who.queue and state = 'waiting' and group_name is null and priority < worse
          order by priority desc, id desc limit few) newest;
  end if;
  return is_found is true;
end $$;

-- (last_priority, last_id) is the worker's cursor, the last key that it claimed. Starting there
-- skips the dead index entries that an old transaction keeps alive, and any held jobs ahead. The
-- cursor is trusted within its own priority only, so it can reorder equals and nothing else. That
-- priority is written as a range, so that no other index fits.
--
-- Whatever the cursor does not supply comes from the head, so a short batch means that nothing else can run.
--
-- An index scan checks every entry to the end of its page, unless a bound stops it. So the worker guesses
-- `reach`, how far past the cursor the ids that it wants lie. If that is too little, the scan is made again.
create function conveyor.lock_next_jobs(
  who conveyor.claimant, gated text[], slots integer, last_priority integer, last_id bigint, reach bigint default null
) returns tid[] language plpgsql as $$
declare
  heads conveyor.head[];
  taken tid[] := '{}';
  has_runnable boolean;
begin
  if conveyor.has_expired_backlog() then
    return conveyor.lock_by_name(who, conveyor.runnable_heads(who.queue, who.handled, gated), slots, taken);
  elsif who.handled is null and who.held = '{}' and gated = '{}' and not who.is_lifo then
    if last_id is not null then  -- This is the usual claim.
      taken := array(
        select ctid from conveyor.jobs j
        where queue_name = who.queue and state = 'waiting' and group_name is null and conveyor.may_take(who, j)
          and priority >= last_priority and priority <= last_priority
          and id > last_id and id <= coalesce(last_id + reach, 9223372036854775807)
          and (select priority from conveyor.first_before(who.queue, last_priority)) is null
        order by priority, id limit slots for update skip locked);
      if cardinality(taken) = slots then
        return taken;
      elsif reach is not null then
        return conveyor.lock_next_jobs(who, gated, slots, last_priority, last_id);
      end if;
    end if;
    return taken || array(
      select ctid from conveyor.jobs j
      where queue_name = who.queue and state = 'waiting' and group_name is null
        and (conveyor.may_take(who, j) and ctid <> all (taken)) is true
      order by priority, id limit slots - cardinality(taken) for update skip locked);
  elsif who.is_lifo then
    return conveyor.lock_newest(who, gated, slots, last_priority, last_id);
  elsif cardinality(who.handled) <= 1 then
    return case when who.handled <@ gated or conveyor.is_held_for(who, who.handled[1]) then '{}'
                else conveyor.lock_of_name(who, slots, last_priority, last_id, reach) end;
  end if;

  -- Some names must be stepped over. Each way of doing so costs more than the one before.
  if gated <> '{}' then  -- The cursor is likely to lie in a gated name's backlog.
    has_runnable := conveyor.has_runnable_name(who, gated);
  end if;
  if has_runnable is not false and last_id is not null and not conveyor.can_take_better(who, gated, last_priority) then
    taken := conveyor.lock_stretch(who, gated, last_priority, last_id, last_priority, slots, taken);
  end if;
  if cardinality(taken) = slots then
    return taken;
  elsif gated = '{}' then
    has_runnable := conveyor.has_runnable_name(who, gated);
  end if;
  if has_runnable is null then
    taken := taken || conveyor.lock_stretch(who, gated, -2147483648, -1, 2147483647, slots - cardinality(taken), taken);
  end if;
  if cardinality(taken) < slots and has_runnable is not false then
    heads := conveyor.runnable_heads(who.queue, who.handled, gated);
  end if;
  if cardinality(heads) > 1 then
    taken := taken || conveyor.lock_stretch(
      who, gated, (heads[1]).priority, (heads[1]).id - 1, 2147483647, slots - cardinality(taken), taken);
  end if;
  if cardinality(heads) > 0 and cardinality(taken) < slots then
    taken := taken || conveyor.lock_by_name(who, heads, slots - cardinality(taken), taken);
  end if;
  return taken;
end $$;

-- Reads two bounded stretches of the best priority: the newest ids, and those from the cursor down. The
-- entries between them are of jobs that were claimed lately. Whatever they do not supply comes by name.
create function conveyor.lock_newest(
  who conveyor.claimant, gated text[], slots integer, last_priority integer, last_id bigint
) returns tid[] language plpgsql as $$
declare
  reach constant integer := 1000 + 4 * slots;
  level constant integer := (select priority from conveyor.first_before(who.queue, 2147483648));
  newest bigint;
  taken tid[];
begin
  if level is null then
    return '{}';
  elsif level = last_priority and last_id > 0 then
    newest := (select max(id) from conveyor.jobs);
  else
    last_id := null;
    newest := (select id from conveyor.jobs
               where queue_name = who.queue and state = 'waiting' and group_name is null and priority <= level
               order by priority desc, id desc limit 1);
  end if;
  taken := array(
    select locked.ctid from unnest(array[newest, least(last_id, newest - reach)]) top, lateral (
      select ctid from conveyor.jobs j
      where queue_name = who.queue and state = 'waiting' and group_name is null
        and priority >= level and priority <= level and id <= top and id > top - reach
        and (conveyor.may_take(who, j) and conveyor.takes_name(who, name) and name <> all (gated)) is true
      order by priority desc, id desc for update skip locked) locked
    limit slots);
  if cardinality(taken) < slots then
    taken := taken || conveyor.lock_by_name(
      who, conveyor.runnable_heads(who.queue, who.handled, gated), slots - cardinality(taken), taken);
  end if;
  return taken;
end $$;

-- Rewrites a rate such as '1,000 jobs per hr' as one that rate_period() reads. Null if it is no rate.
create function conveyor.plain_rate(typed text) returns text language plpgsql immutable as $$
declare
  spelt constant text := btrim(regexp_replace(lower(typed collate "C"), E'(\\s|\xc2\xa0)+', ' ', 'g'));
  part constant text[] := regexp_match(
    regexp_replace(spelt, ' ?(?:r|req|q|t|j)p([smhd])$', '/\1'),
    '^([1-9][0-9]*|[1-9][0-9]{0,2}(?:[,_][0-9]{3})+)(?: ?(?:jobs?|calls?|requests?|reqs?|starts?|times?|x))?'
    '(?: ?/ ?| (?:per|an?|each|every|in) )([1-9][0-9]{0,4})? ?([a-z]+)$');
  count constant text := translate(part[1], ',_', '');
  plain constant text := count || '/' || case
    when part[3] ~ '^(w|wks?|weeks?)$' then 7 * coalesce(part[2], '1')::integer || 'd'
    when part[3] ~ '^hrs?$' then concat(part[2], 'h')
    else concat(part[2], part[3]) end;
begin
  return case when typed collate "C" ~ '[^A-Za-z]M\s*$' then null  -- a minute, or a month?
              when conveyor.rate_period(spelt) is not null then spelt
              when conveyor.rate_period(plain) is not null then plain end;
end $$;

-- Names and groups have their limits in two tables, which share the routines below. A limit's
-- `subject` is its job name or its group, and `field` is the column that holds it.
create function conveyor.check_limit_key(queue text, field text, subject text) returns void language sql as $$
  select conveyor.check_one_queue(queue, '__all__'), conveyor.check_pause_name(field, subject)
$$;

create function conveyor.record_limit_change(queue text, field text, subject text, detail text) returns void
language sql as $$
  select conveyor.record('limit', queue, case field when 'job_name' then subject else '__all__' end, detail,
                         case field when 'group_name' then subject end)
$$;

create or replace function conveyor.record_limit() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  field constant text := case tg_table_name when 'limits' then 'job_name' else 'group_name' end;
  subject constant text := to_jsonb(new) ->> field;
  old_subject constant text := to_jsonb(old) ->> field;
begin
  if tg_when = 'BEFORE' and tg_op <> 'TRUNCATE' then
    perform conveyor.check_limit_key(new.queue_name, field, subject);
    if new.concurrency is null and new.rate is null then
      raise check_violation using message = 'a limit needs a concurrency, a rate, or both';
    elsif new.rate is not null and conveyor.plain_rate(new.rate) is null then
      raise check_violation using message = format(
        'rate %s is not a rate: write a whole number and a period, like "100/s", "600/min", "1/5s" or "500 per hour"',
        to_json(left(new.rate, 60)));
    end if;
    new.rate := conveyor.plain_rate(new.rate);
    return new;
  elsif tg_op = 'TRUNCATE' then
    execute format('select conveyor.record_limit_change(queue_name, $1, %I, $2) from conveyor.%I', field, tg_table_name)
    using field, 'cleared';
  elsif new is distinct from old then
    if tg_op <> 'INSERT' and (old.queue_name, old_subject) is distinct from (new.queue_name, subject) then
      perform conveyor.record_limit_change(old.queue_name, field, old_subject, 'cleared');
    end if;
    if tg_op <> 'DELETE' then
      perform case when field = 'job_name' or subject = '__all__' then conveyor.warn_if_unknown('limit', new.queue_name, subject)
                   else conveyor.warn_if_unknown_group('limit', new.queue_name, '__all__', subject) end,
              conveyor.record_limit_change(new.queue_name, field, subject,
                                           concat_ws(', ', 'concurrency ' || new.concurrency, 'rate ' || new.rate));
    end if;
  end if;
  return null;
end $$;
revoke execute on function conveyor.record_limit() from public;
comment on function conveyor.record_limit() is 'conveyor-pg: private';

-- A setting that is left out stays as it is, and null clears one. The lowest integer and '(unchanged)'
-- stand for "left out". A limit with nothing left in it is removed. Returns the table's row as it now is.
create function conveyor.change_limit(
  nothing anyelement, field text, queue text, subject text, concurrency integer, rate text, actor text
) returns anyelement language plpgsql set enable_seqscan = off set jit = off as $$
declare
  keeps_concurrency constant boolean := concurrency is not distinct from -2147483648;
  keeps_rate constant boolean := rate is not distinct from '(unchanged)';
  this_row constant text := format('from %s where (queue_name, %I) = ($1, $2)', pg_typeof(nothing), field);
  result alias for $0;
begin
  perform conveyor.check_limit_key(queue, field, subject);
  if keeps_concurrency and keeps_rate then
    raise check_violation using message = 'a limit needs a concurrency, a rate, or both';
  end if;
  perform conveyor.act_as(actor, null);
  execute format('select * %s for update', this_row) into result using queue, subject;
  concurrency := case when keeps_concurrency then result.concurrency else concurrency end;
  rate := case when keeps_rate then result.rate else rate end;
  if concurrency is null and rate is null then
    if result.queue_name is not null then
      execute 'delete ' || this_row using queue, subject;
    end if;
    select queue, subject into result;
  else
    -- Someone else may have made this limit since the look above.
    execute format('insert into %s as l values ($1, $2, $3, $4) on conflict (queue_name, %I) do update
                    set concurrency = case when $5 then l.concurrency else excluded.concurrency end,
                        rate = case when $6 then l.rate else excluded.rate end
                    returning *', pg_typeof(nothing), field)
    into result using queue, subject, concurrency, rate, keeps_concurrency, keeps_rate;
  end if;
  perform conveyor.act_as(null, null);
  return result;
end $$;

create function conveyor.set_limit(
  queue_name text, job_name text default '__all__', concurrency integer default -2147483648,
  rate text default '(unchanged)', actor text default null
) returns conveyor.limits language sql as $$
  select conveyor.change_limit(null::conveyor.limits, 'job_name', queue_name, job_name, concurrency, rate, actor)
$$;

create function conveyor.limits_covering(queue text, name text) returns setof conveyor.limits language sql stable as $$
  select l.* from conveyor.covering_targets(queue, name), lateral (
    select * from conveyor.limits where (queue_name, job_name) = (wide_queue, wide_name) offset 0) l
$$;

create trigger prepare before insert or update on conveyor.group_limits
  for each row execute function conveyor.record_limit();

create trigger record after insert or update or delete on conveyor.group_limits
  for each row execute function conveyor.record_limit();

create trigger record_truncate before truncate on conveyor.group_limits execute function conveyor.record_limit();

create function conveyor.set_group_limit(
  queue_name text, group_name text default '__all__', concurrency integer default -2147483648,
  rate text default '(unchanged)', actor text default null
) returns conveyor.group_limits language sql as $$
  select conveyor.change_limit(null::conveyor.group_limits, 'group_name', queue_name, group_name, concurrency, rate, actor)
$$;

-- Whether any of these groups has a limit. It spares a claim the gates of groups that have none.
create function conveyor.may_be_limited(queue text, groups text[]) returns boolean language plpgsql stable as $$
begin
  return exists (select from unnest('__all__'::text || groups) wanted, lateral (
    select from conveyor.group_limits where (queue_name, group_name) = (queue, wanted) offset 0) own);
end $$;

-- The limit that applies to a group. A setting that its own row leaves empty comes from the default.
create function conveyor.limit_of_group(queue text, wanted text)
returns table (concurrency integer, rate text, period float8, per_second float8) language sql stable as $$
  select coalesce(own.concurrency, usual.concurrency), coalesce(own.rate, usual.rate),
         coalesce(own.period, usual.period), coalesce(own.per_second, usual.per_second)
  from (select) one
  left join lateral (select * from conveyor.group_limits where (queue_name, group_name) = (queue, wanted) offset 0) own on true
  left join lateral (select * from conveyor.group_limits where (queue_name, group_name) = (queue, '__all__') offset 0) usual on true
$$;

-- The rate grows by the same factor every second, from at most one job a second to the standing
-- rate limit, or else to 10,000 a second. Then the ramp is gone.
create or replace view conveyor.ramp_status as
  select queue_name, job_name, duration::interval, started_at,
         (select slowest * (fastest / slowest) ^ progress
          from (select coalesce(min(per_second), 10000) from (
                  select per_second from conveyor.limits_covering(r.queue_name, r.job_name)
                  union all
                  select per_second from conveyor.limit_of_group(r.queue_name, r.group_name) where r.group_name <> '__all__'
                ) rates) standing (fastest),
               least(1, fastest / 10) slowest) as per_second,
         group_name
  from conveyor.ramps r,
  coalesce(date_part('epoch', clock_timestamp() - started_at) / date_part('epoch', duration), 0) progress
  where progress < 1;

-- A new pause stops the ramps that it covers. A handler's pause ends by itself, with nobody to ask
-- for a ramp again, so after one of those they start over.
create function conveyor.stop_ramps(pause anyelement) returns void language plpgsql
set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
  its_group constant text := conveyor.group_of(pause);
  -- This is the reverse of covering_targets(), in a form that a plan made for this one pause can look up.
  covered constant tid[] := array(
    select ctid from conveyor.ramps
    where case when its_group = '__all__' and '__all__' not in (pause.queue_name, pause.job_name)
      then array[queue_name, job_name] = array[pause.queue_name, pause.job_name]
      else (pause.queue_name = '__all__' or queue_name = pause.queue_name)
       and (its_group = '__all__' or group_name = its_group)
       and (pause.job_name = '__all__' or job_name = pause.job_name) end
    for update skip locked);
begin
  if covered = '{}' then
    return;
  elsif pause.hold = 'handler' then
    update conveyor.ramps set started_at = null where ctid = any (covered);
  else
    delete from conveyor.ramps where ctid = any (covered);
  end if;
end $$;

create function conveyor.start_ramp(queue text, name text, length interval, wanted_group text default '__all__')
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  if length <= '0' then
    raise check_violation using message = 'a ramp must last longer than zero';
  end if;
  insert into conveyor.ramps (queue_name, job_name, duration, group_name)
  select q, name, length, wanted_group from unnest(conveyor.queues_of(queue)) q
  on conflict (queue_name, group_name, job_name) do update set duration = excluded.duration, started_at = null;
  perform conveyor.record('ramp', queue, name, 'over ' || date_part('epoch', length) || ' s',
                          nullif(wanted_group, '__all__'));
end $$;
revoke execute on function conveyor.start_ramp(text,text,interval,text) from public;
comment on function conveyor.start_ramp(text,text,interval,text) is 'conveyor-pg: private';

-- Every ramp of a name or a queue, and the first 100 of groups. A function keeps its plan, which takes
-- far longer to make than to run.
create function conveyor.list_ramps(queue text) returns setof conveyor.ramp_status language plpgsql stable
set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return query
    select * from conveyor.ramp_status where queue in (queue_name, '__all__') and group_name = '__all__'
    union all
    (select * from conveyor.ramp_status where queue in (queue_name, '__all__') and group_name <> '__all__'
     order by queue_name, group_name limit 100);
end $$;

create function conveyor.spend_passes(ids bigint[]) returns void language plpgsql as $$
begin
  with spent as (
    delete from conveyor.canaries
    where ctid = any (array(select ctid from conveyor.canaries where job_id = any (ids) for update skip locked))
    returning job_id, pause_queue, pause_name, pause_hold, pause_group)
  insert into conveyor.spent_canaries select * from spent on conflict do nothing;
end $$;

-- Whether no pause but the given one holds a job of this name.
create or replace function conveyor.is_held_only_by(queue text, name text, pause_queue text, pause_name text, pause_hold text)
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
revoke execute on function conveyor.let_through(text,text,text,integer,text) from public;
comment on function conveyor.let_through(text,text,text,integer,text) is 'conveyor-pg: private';

create or replace function conveyor.canary(
  queue_name text, count integer, job_name text default '__all__', actor text default null
) returns setof bigint language sql security definer set search_path = pg_catalog, pg_temp as $$
  select conveyor.let_through(queue_name, job_name, '__all__', count, actor)
$$;
comment on function conveyor.canary(text,integer,text,text) is 'conveyor-pg: private';

create function conveyor.group_canary(
  queue_name text, group_name text, count integer, job_name text default '__all__', actor text default null
) returns setof bigint language sql as $$
  select conveyor.let_through(queue_name, job_name, conveyor.check_one_group(group_name), count, actor)
$$;

-- `room` is what a limit on concurrency leaves, and `pace` is the rate. Either may be null.
--
-- A rate of N a period is a bucket that holds 1 + 4% of N and refills at 96% of the rate. So no
-- window of one period ever sees more than N starts, and a worker that is a little late loses nothing.
create function conveyor.gate_for(
  queue text, name text, wanted_group text, room bigint, pace float8, period float8, moment timestamptz
) returns setof conveyor.gate language sql stable as $$
  select name, greatest(0, least(floor(available), room, 1000000))::integer, available, 0.96 * pace, wanted_group,
         1 + 0.04 * pace * period, moment
  from (select case when pace is not null then least(1 + 0.04 * pace * period, coalesce((
          select tokens + 0.96 * pace * greatest(0, date_part('epoch', moment - counted_at)) from conveyor.buckets
          where (queue_name, group_name, job_name) = (queue, wanted_group, name)), 1)) end offset 0) bucket (available)
$$;

-- The gates of those of the names that have a limit or a ramp. It reads nothing of any other name.
create function conveyor.gates(queue text, names text[], moment timestamptz) returns conveyor.gate[]
language plpgsql as $$
begin
  if names = '{}' then
    return '{}';
  end if;
  return array(
    select gate from unnest(names) gated,
    lateral (select max(concurrency), min(per_second), min(period)
             from ((select concurrency, per_second, period from conveyor.limits
                    where queue_name = queue and job_name >= gated and job_name <= gated order by job_name)
                   union all
                   select null, per_second, 1 from conveyor.ramp_status
                   where (queue_name, group_name, job_name) = (queue, '__all__', gated)) rules
             having count(*) > 0) rule (concurrency, pace, period),
    lateral (select case when concurrency is null then null
                         when gated = '__all__' then (select count(*) from conveyor.jobs
                                                      where state = 'active' and queue_name = queue)
                         else (select count(*) from conveyor.jobs
                               where state = 'active' and queue_name = queue and name = gated) end
            ) counted (running),
    conveyor.gate_for(queue, gated, '__all__', concurrency - running, pace, period, moment) gate);
end $$;

-- One gate for each of the groups, in their order, and then one for each ramp of a name within them. The
-- caller holds the groups' locks. A group that has used up a rate gets a check for when it has a token again.
create function conveyor.group_gates(queue text, groups text[], has_ramps boolean, moment timestamptz)
returns conveyor.gate[] language plpgsql as $$
declare
  gates conveyor.gate[] := array(
    select gate from unnest(groups) gated, conveyor.limit_of_group(queue, gated) rule,
    lateral (select case when has_ramps then (
               select per_second from conveyor.ramp_status
               where (queue_name, group_name, job_name) = (queue, gated, '__all__')) end,
             case when concurrency is not null then (select running from conveyor.count_running(queue, gated)) end
             offset 0) found (ramp, running),
    conveyor.gate_for(queue, '__all__', gated, concurrency - running, least(per_second, ramp),
                      least(period, case when ramp is not null then 1 end), moment) gate);
begin
  if has_ramps then
    gates := gates || array(
      select gate from unnest(groups) gated, lateral (
        select job_name, per_second from conveyor.ramp_status
        where (queue_name, group_name) = (queue, gated) and job_name <> '__all__' offset 0) ramp,
      conveyor.gate_for(queue, job_name, gated, null, per_second, 1, moment) gate);
  end if;
  perform conveyor.recheck_groups_at(
    queue, array_agg(group_name), array_agg(moment + make_interval(secs => greatest(0.01, (1 - tokens) / refill))))
  from unnest(gates) where tokens < 1 having count(*) > 0;
  return gates;
end $$;

-- Takes tokens for the jobs that start at `moment`, given by their names and groups. Returns the names that
-- now have no room, and the seconds until a rate of a name or of the queue allows more.
create function conveyor.charge_gates(
  queue text, gates conveyor.gate[], names text[], groups text[], moment timestamptz, out full_names text[], out wait float8
) language plpgsql as $$
begin
  with charged as (
    select job_name, group_name, max(allowance) as allowance, max(tokens) as tokens, max(refill) as refill,
           max(offered) as offered, sum(starts) as spent
    from (select job_name, group_name, allowance, refill, 0 as starts, tokens as offered,
                 least(capacity, tokens + refill * date_part('epoch', moment - counted_at)) as tokens from unnest(gates)
          union all select name, '__all__', null, null, 1, null, null from unnest(names) name
          union all select '__all__', '__all__', null, null, cardinality(names), null, null
          union all select unnest(array[name, '__all__']), its_group, null, null, 1, null, null
                    from unnest(names, groups) starting (name, its_group) where groups is not null) counted
    group by job_name, group_name
  ), saved as (
    insert into conveyor.buckets (queue_name, job_name, group_name, tokens, counted_at)
    select queue, job_name, group_name, tokens - spent, moment from charged where spent > 0 and tokens is not null
    on conflict (queue_name, group_name, job_name) do update set tokens = excluded.tokens, counted_at = moment)
  -- It waits at least 10 ms, for a batch, and at most a second, as a ramp's rate may have risen by then.
  -- A rate that has gained a token since the jobs were chosen has still kept some of them back.
  select array_agg(job_name) filter (where spent >= allowance and job_name <> '__all__'),
         min(least(1, greatest(0.01, (1 - tokens + spent) / refill))) filter (where offered - spent < 1)
  into full_names, wait from charged where group_name = '__all__';
end $$;

-- Starts the clock of each ramp whose jobs are no longer paused, and removes those that are over.
create function conveyor.advance_ramps(who conveyor.claimant, moment timestamptz) returns void language plpgsql as $$
begin
  with due as (
    select ctid, started_at from conveyor.ramps
    where (queue_name, group_name) = (who.queue, '__all__')
      and coalesce(started_at + duration < moment, not conveyor.is_held_for(who, job_name))
    for update skip locked
  ), begun as (
    update conveyor.ramps set started_at = moment
    where ctid = any (array(select ctid from due where started_at is null)))
  delete from conveyor.ramps where ctid = any (array(select ctid from due where started_at is not null));
end $$;

-- Locks the jobs that could start, and returns them best first: the next of the names that have no
-- gate here, as many of each gated name as it has room for, and the canaries.
create function conveyor.lock_candidates(
  who conveyor.claimant, gates conveyor.gate[], wanted integer, last_priority integer, last_id bigint
) returns conveyor.candidate[] language plpgsql as $$
declare
  locked tid[] := '{}';
begin
  if '__all__' <> all (who.held) then
    locked := conveyor.lock_next_jobs(who, array(select job_name from unnest(gates)), wanted, last_priority, last_id);
    if gates <> '{}' then
      locked := locked || conveyor.lock_by_name(who, array(
        select (priority, id, job_name, allowance)::conveyor.head from unnest(gates), lateral (
          select priority, id, group_name from conveyor.jobs
          where queue_name = who.queue and state = 'waiting' and name >= job_name and name <= job_name
          order by name, num_nonnulls(group_name), priority, id limit 1) first
        where allowance > 0 and first.group_name is null order by priority, id limit wanted + 100), wanted, '{}');
    end if;
  end if;
  if who.held <> '{}' then
    -- A worker gives back all but one of the jobs on their last stall, and that would waste their passes.
    locked := locked || array(
      select distinct on (case when not is_on_last_stall then canary.id end) canary.ctid
      from conveyor.canaries pass, lateral (
        select ctid, id, stalls > 0 and stalls >= max_stalls - 1 as is_on_last_stall from conveyor.jobs j
        where id = pass.job_id
          and (state = 'waiting' and group_name is null and conveyor.may_take(who, j)
               and (who.handled is null or name = any (who.handled))
               and conveyor.is_held_only_by(who.queue, name, pause_queue, pause_name, pause_hold)) is true
        for update skip locked) canary
      where pass.queue_name = who.queue);
  end if;
  return array(
    select (priority, conveyor.place_for(who, id), name, ctid)::conveyor.candidate from conveyor.jobs
    where ctid = any (locked) order by 1);
end $$;

-- Whether the queue's workers differ in the names that they take, and so must share its limit.
create function conveyor.has_choosy_workers(queue text, moment timestamptz) returns boolean language plpgsql stable as $$
begin
  return exists (select from conveyor.served_queues
                 where queue_name = queue and job_names is not null and expires_at > moment);
end $$;

-- Of the jobs that a worker is ready to start, returns how many the queue's limit has room for, once
-- room is left for better jobs that only other workers can run. It notes what this worker must wait for,
-- and says within how many seconds it must ask again.
create function conveyor.share_room(
  who conveyor.claimant, waiter text, ready conveyor.candidate[], room integer, out share integer, out wait float8
) language plpgsql as $$
declare
  refused conveyor.candidate[];
begin
  select count(*) filter (where is_ours) into share from (
    select priority, id, true as is_ours from unnest(ready)
    union all
    select priority, id, false from conveyor.limit_waiters, unnest(jobs)
    where queue_name = who.queue and expires_at > clock_timestamp() and name <> all (who.handled)
    order by priority, id limit room) best;
  refused := ready[share + 1:];
  delete from conveyor.limit_waiters
  where queue_name = who.queue and (expires_at < clock_timestamp() or worker_id = waiter and refused = '{}');
  -- The note lapses soon, so that a worker which has frozen or closed keeps no room for long.
  insert into conveyor.limit_waiters
  select who.queue, waiter, refused, clock_timestamp() + '1.5 s' where refused <> '{}'
  on conflict (queue_name, worker_id) do update set jobs = excluded.jobs, expires_at = excluded.expires_at;
  if share < least(room, cardinality(ready)) then  -- It has left room for another worker, which may not use it all.
    perform conveyor.wake(who.queue);
    wait := 0.05;
  elsif refused <> '{}' then  -- It must renew its note.
    wait := 1;
  end if;
end $$;

-- Like lock_next_jobs, for jobs up to the priority `worst`. `taken` is null if another worker is admitting,
-- and `wait` is the seconds until it is worth asking again, if that is known.
create function conveyor.admit_jobs(
  who conveyor.claimant, slots integer, last_priority integer, last_id bigint, worst bigint,
  out taken tid[], out started timestamptz, out wait float8
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  queue constant text := who.queue;
  queue_gate conveyor.gate[];
  room integer;
  is_shared boolean;
  throttled text[];
  watched text[];  -- the names whose gates are looked at before any job is chosen
  watched_gates conveyor.gate[];
  gates conveyor.gate[] := '{}';
  candidates conveyor.candidate[];
  ready conveyor.candidate[] := '{}';
  overflowing text[];
  share integer;
  share_wait float8;
  full_names text[];
begin
  if not pg_try_advisory_xact_lock(conveyor.admission_lock_key(queue)) then
    return;
  end if;
  started := clock_timestamp();
  perform conveyor.advance_ramps(who, started)
  where exists (select from conveyor.ramps where (queue_name, group_name) = (queue, '__all__'));
  queue_gate := conveyor.gates(queue, '{__all__}', started);
  room := (queue_gate[1]).allowance;
  is_shared := room is not null and conveyor.has_choosy_workers(queue, started);
  -- A worker that shares the room must know what it would take, even if it may take nothing now. It
  -- looks ahead by the most that the limit can ever let start at once.
  slots := least(slots, room + case when not is_shared then 0 else (
    select least(concurrency, 1 + 0.04 * per_second * period) from conveyor.limits
    where (queue_name, job_name) = (queue, '__all__')) end);
  throttled := coalesce((select names from conveyor.throttled_names where queue_name = queue), '{}');
  watched := array(select name from unnest(throttled) name where conveyor.takes_name(who, name) and slots > 0);

  -- A name that turns out to have too little room is watched in the next round. In the last, every
  -- limited name is, so nothing can overflow.
  for round in 1 .. case when slots > 0 then 3 else 0 end loop
    watched_gates := conveyor.gates(queue, watched, started);
    candidates := conveyor.lock_candidates(who, watched_gates, slots, last_priority, last_id);
    gates := watched_gates || conveyor.gates(
      queue, array(select name from unnest(candidates) except select unnest(watched)), started);
    select coalesce(array_agg(job order by job) filter (where fits), '{}'),
           array_agg((job).name) filter (where not fits and not conveyor.is_held_for(who, (job).name))
    into ready, overflowing
    from (select job, (row_number() over of_name - 1 <= max(allowance) over (partition by name)) is not false as fits
          from (select null::conveyor.candidate, job_name, allowance from unnest(gates)
                union all select job, job.name, null from unnest(candidates) job) listed (job, name, allowance)
          window of_name as (partition by name order by job nulls first)) judged
    where (job).id is not null and (job).priority <= worst;
    exit when overflowing is null;
    watched := array(
      select unnest(watched || overflowing)
      union
      select job_name from (select job_name from conveyor.limits where queue_name = queue
                            union all select job_name from conveyor.ramps
                                      where (queue_name, group_name) = (queue, '__all__')) limited
      where round = 2 and job_name <> '__all__' and conveyor.takes_name(who, job_name));
  end loop;
  ready := ready[:slots];
  started := clock_timestamp();  -- after the end of every job that has made room for these

  share := cardinality(ready);
  if is_shared then
    select * into share, share_wait from conveyor.share_room(who, who.worker, ready, room);
  end if;
  taken := array(select location from unnest(ready[:share]));
  if who.held <> '{}' then
    perform conveyor.spend_passes(array(select abs(id) from unnest(ready[:share])));
  end if;
  select * into full_names, wait
  from conveyor.charge_gates(queue, queue_gate || gates, array(select name from unnest(ready[:share])), null, started);
  wait := least(wait, share_wait);

  full_names := array(select unnest(throttled) except select unnest(watched) union select unnest(full_names) order by 1);
  if full_names <> throttled then
    insert into conveyor.throttled_names values (queue, full_names)
    on conflict (queue_name) do update set names = excluded.names;
  end if;
end $$;
revoke execute on function conveyor.admit_jobs(conveyor.claimant,integer,integer,bigint,bigint) from public;
comment on function conveyor.admit_jobs(conveyor.claimant,integer,integer,bigint,bigint) is 'conveyor-pg: private';

-- Returns whether the job's name, or its group, is now paused for the whole `length`. If not, the worker
-- delays the job.
--
-- Jobs that are running when one of them pauses their name tend to ask for the same, a moment later.
-- Each extension would be an entry in the history, a barrier and a wake-up, so a small one is not made.
--
-- One statement calls this for many groups. So it inserts the pause itself, where add_pause would start
-- a subtransaction for each.
create function conveyor.pause_from_handler(
  worker text, job_id bigint, job_claim bigint, length interval, why text, is_for_group boolean default false
) returns boolean language plpgsql security definer set search_path = pg_catalog, pg_temp
set lock_timeout = '5s' set enable_seqscan = off set jit = off as $$
declare
  ends_at constant timestamptz := statement_timestamp() + length;
  queue text;
  its_name text;
  its_group text;
  shortfall interval;
begin
  select queue_name, case when is_for_group then '__all__' else name end,
         case when is_for_group then group_name else '__all__' end
  into queue, its_name, its_group from conveyor.jobs
  where id = job_id and (state = 'active' and claim = job_claim and worker_id = worker) is true;
  if its_group is null then
    return false;
  elsif is_for_group then
    select coalesce(ends_at - expires_at, '0') into shortfall from conveyor.paused_groups
    where (group_name, queue_name, job_name, hold) = (its_group, queue, its_name, 'handler');
  else
    select coalesce(ends_at - expires_at, '0') into shortfall from conveyor.paused_job_names
    where (queue_name, job_name, hold) = (queue, its_name, 'handler');
  end if;
  if shortfall <= least(length / 4, '5 s') then
    return shortfall <= '0';
  elsif not conveyor.try_lock_pause(queue, its_name, 'handler', its_group) then
    return false;
  end if;
  perform conveyor.act_as('job ' || job_id, null);
  if is_for_group then
    insert into conveyor.paused_groups (group_name, queue_name, hold, reason, expires_at)
    values (its_group, queue, 'handler', why, ends_at) on conflict do nothing;
  else
    insert into conveyor.paused_job_names (queue_name, job_name, hold, reason, expires_at)
    values (queue, its_name, 'handler', why, ends_at) on conflict do nothing;
  end if;
  perform conveyor.act_as(null, null);
  return true;
end $$;
revoke execute on function conveyor.pause_from_handler(text,bigint,bigint,interval,text,boolean) from public;
comment on function conveyor.pause_from_handler(text,bigint,bigint,interval,text,boolean) is 'conveyor-pg: private';

-- Both kinds of row. Each pause is looked up, so that no plan reads them all.
create view conveyor.breaker_states as
  select queue_name::text, job_name::text, failures::integer, within::interval, cooldown::interval, ramp::interval,
         case when paused_at is null then 'closed' when canary_id is null then 'open' else 'testing' end as state,
         trips, case when paused_at is not null and canary_id is null then retry_at end as retry_at, canary_id,
         per_group, group_name, paused_at
  from conveyor.breakers b, lateral (select case group_name
    when '__all__' then (select paused_at from conveyor.paused_job_names p
                         where (p.queue_name, p.job_name, hold) = (b.queue_name, b.job_name, 'breaker'))
    else (select paused_at from conveyor.paused_groups p where p.group_name = b.group_name
            and ((p.queue_name, p.job_name, hold) = (b.queue_name, b.job_name, 'breaker')) is true)
    end offset 0) its_pause (paused_at);

create or replace view conveyor.breaker_status as
  select queue_name, job_name, failures, within, cooldown, ramp, state, trips, retry_at, canary_id, per_group,
         (select count(*) from conveyor.breakers g where g.queue_name = b.queue_name and g.job_name = b.job_name
            and g.group_name <> '__all__' and cooldowns is not null) as open_groups
  from conveyor.breaker_states b where group_name = '__all__';

create view conveyor.group_breaker_status as
  select queue_name, job_name, group_name, state, trips, retry_at, canary_id
  from conveyor.breaker_states where group_name <> '__all__' and state <> 'closed';

create function conveyor.check_breaker(queue text, name text, wanted_group text default '__all__')
returns void language plpgsql as $$
begin
  insert into conveyor.breaker_checks (queue_name, job_name, group_name) values (queue, name, wanted_group);
end $$;

-- Gives a group its own row, unless it has one. The caller has locked the name's row, `of_name`, so that
-- the settings cannot change meanwhile, and the group's pause, so that this waits for nobody.
create function conveyor.add_group_breaker(of_name conveyor.breakers, wanted_group text) returns void
language plpgsql as $$
begin
  insert into conveyor.breakers (queue_name, job_name, failures, within, cooldown, ramp, per_group, group_name, retry_at)
  values (of_name.queue_name, of_name.job_name, of_name.failures, of_name.within, of_name.cooldown, of_name.ramp,
          of_name.per_group, wanted_group, clock_timestamp() + of_name.within)
  on conflict do nothing;
end $$;

-- A person may open a breaker too, by pausing under its hold.
create function conveyor.on_breaker_opened() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  its_group constant text := conveyor.group_of(new);
  of_name conveyor.breakers;
begin
  if its_group = '__all__' then
    perform conveyor.check_breaker(queue_name, job_name) from conveyor.breakers
    where (queue_name, job_name, group_name) = (new.queue_name, new.job_name, '__all__');
    return null;
  end if;
  select * into of_name from conveyor.breakers
  where (queue_name, job_name, group_name) = (new.queue_name, new.job_name, '__all__') and per_group for key share;
  if found then
    perform conveyor.add_group_breaker(of_name, its_group), conveyor.wake(new.queue_name);
    update conveyor.breakers set retry_at = clock_timestamp() + cooldown, cooldowns = 1
    where (queue_name, job_name, group_name) = (new.queue_name, new.job_name, its_group);
  end if;
  return null;
end $$;
revoke execute on function conveyor.on_breaker_opened() from public;
comment on function conveyor.on_breaker_opened() is 'conveyor-pg: private';

create trigger breaker_opened after insert on conveyor.paused_job_names
  for each row when (new.hold = 'breaker') execute function conveyor.on_breaker_opened();

create trigger breaker_opened after insert on conveyor.paused_groups
  for each row when (new.hold = 'breaker' and new.paused_by <> 'breaker') execute function conveyor.on_breaker_opened();

-- However its pause ends, a person's resume included, a breaker starts afresh.
create or replace function conveyor.on_breaker_closed() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  its_group constant text := conveyor.group_of(old);
begin
  update conveyor.breakers
  set closed_at = clock_timestamp(), canary_id = null, cooldowns = null,
      retry_at = case when its_group <> '__all__' then clock_timestamp() + ramp + within end
  where (queue_name, job_name, group_name) = (old.queue_name, old.job_name, its_group);
  delete from conveyor.breaker_failures where (queue_name, job_name, group_name) = (old.queue_name, old.job_name, its_group);
  return null;
end $$;
revoke execute on function conveyor.on_breaker_closed() from public;
comment on function conveyor.on_breaker_closed() is 'conveyor-pg: private';

create trigger breaker_closed after delete on conveyor.paused_groups
  for each row when (old.hold = 'breaker') execute function conveyor.on_breaker_closed();

-- A setting that is left out stays as it is; the arguments' defaults stand for "left out". Null clears
-- the ramp, and gives any other setting its default. These are the only defaults that a breaker has.
-- For `per_group`, null means "left out". When it changes, whatever is open still closes in the usual way.
create function conveyor.set_breaker(
  queue_name text, job_name text, failures integer default -2147483648, within interval default '-2147483648 s',
  cooldown interval default '-2147483648 s', ramp interval default '-2147483648 s', actor text default null,
  per_group boolean default null
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  same constant interval := '-2147483648 s';
  fresh constant conveyor.breakers := jsonb_populate_record(null::conveyor.breakers, jsonb_build_object(
    'queue_name', queue_name, 'job_name', job_name, 'group_name', '__all__', 'trips', 0, 'per_group', false,
    'failures', 5, 'within', '1 min', 'cooldown', '30 s', 'ramp', '1 min'));
  is_new boolean;
  old conveyor.breakers;
begin
  insert into conveyor.breakers values (fresh.*) on conflict do nothing;
  is_new := found;
  select * into old from conveyor.breakers b
  where (b.queue_name, b.job_name, b.group_name) = (fresh.queue_name, fresh.job_name, '__all__') for update;
  failures := case failures when -2147483648 then old.failures else coalesce(failures, fresh.failures) end;
  within := case within when same then old.within else coalesce(within, fresh.within) end;
  cooldown := case cooldown when same then old.cooldown else coalesce(cooldown, fresh.cooldown) end;
  ramp := case ramp when same then old.ramp else coalesce(ramp, '0') end;
  per_group := coalesce(per_group, old.per_group);
  if not is_new and (failures, within, cooldown, ramp, per_group)
                  = (old.failures, old.within, old.cooldown, old.ramp, old.per_group) then
    return;
  end if;
  update conveyor.breakers b
  set (failures, within, cooldown, ramp) = (set_breaker.failures, set_breaker.within, set_breaker.cooldown, set_breaker.ramp),
      per_group = set_breaker.per_group,
      -- An open breaker's wait follows the new cooldown.
      retry_at = case when canary_id is not null or group_name <> '__all__' and cooldowns is null then retry_at
        else retry_at + (set_breaker.cooldown - old.cooldown) * coalesce(cooldowns, 2 ^ least(trips - 1, 4)) end
  where (b.queue_name, b.job_name) = (old.queue_name, old.job_name);
  perform conveyor.check_breaker(queue_name, job_name), conveyor.act_as(actor, null);
  perform conveyor.warn_if_unknown('breaker', queue_name, job_name),
          conveyor.record('breaker', queue_name, job_name, format(
    '%s failures within %s s%s; cooldown %s s', failures, date_part('epoch', within),
    case when per_group then ', for each group' end, date_part('epoch', cooldown)));
  perform conveyor.act_as(null, null);
end $$;
revoke execute on function conveyor.set_breaker(text,text,integer,interval,interval,interval,text,boolean) from public;
comment on function conveyor.set_breaker(text,text,integer,interval,interval,interval,text,boolean) is 'conveyor-pg: private';

-- Nothing else would lift its pauses, so this does.
create or replace function conveyor.clear_breaker(queue_name text, job_name text, actor text default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  groups text[];
begin
  delete from conveyor.breakers b
  where (b.queue_name, b.job_name, b.group_name) = (clear_breaker.queue_name, clear_breaker.job_name, '__all__');
  if not found then
    return false;
  end if;
  with cleared as (  -- With the name's row gone, no group can be added.
    delete from conveyor.breakers b where (b.queue_name, b.job_name) = (clear_breaker.queue_name, clear_breaker.job_name)
    returning group_name)
  select array_agg(group_name) into groups from cleared;
  delete from conveyor.breaker_failures f
  where (f.queue_name, f.job_name) = (clear_breaker.queue_name, clear_breaker.job_name);
  -- The groups come first, so that the barrier of every queue is taken only at the end of the commit.
  perform conveyor.act_as(actor, 'the breaker was cleared');
  delete from conveyor.paused_groups p where p.group_name = any (groups)
    and ((p.queue_name, p.job_name, hold) = (clear_breaker.queue_name, clear_breaker.job_name, 'breaker')) is true;
  perform conveyor.record('breaker', queue_name, job_name, 'cleared');
  perform conveyor.resume(queue_name, job_name, 'the breaker was cleared', 'breaker', actor => actor);
  return true;
end $$;
comment on function conveyor.clear_breaker(text,text,text) is 'conveyor-pg: private';

create function conveyor.has_failed_enough(queue text, name text, wanted_group text, failures integer, within interval)
returns boolean language plpgsql stable as $$
begin
  return exists (
    select from conveyor.breaker_failures
    where (queue_name, job_name, group_name) = (queue, name, wanted_group) and failed_at > statement_timestamp() - within
    offset failures - 1);
end $$;

-- Called with a worker's outcomes. For the breakers that count them, it also forgets failures that have
-- left the window. An error that is the job's own fault says nothing of the name, and is not counted.
-- Nor does a breaker for each group count a job that has none, as no pause could hold those alone.
-- Returns whether a whole name has now failed enough to trip.
create function conveyor.count_failures(queue text, worker text, outcomes jsonb) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  names text[];
  groups text[];
  is_tripping boolean;
begin
  perform conveyor.check_breaker(queue, job_name, group_name) from conveyor.breakers
  where canary_id = any (array(select id from jsonb_to_recordset(outcomes) o (id bigint)));
  with counted as (
    insert into conveyor.breaker_failures (queue_name, job_name, job_id, error, group_name)
    select queue, j.name, o.id, concat(o.error ->> 'type'), counted_for
    from jsonb_to_recordset(outcomes) o (id bigint, claim bigint, error jsonb, is_own_fault boolean),
    lateral (select name, group_name from conveyor.jobs  -- recorded by this very call, so counted once
             where id = o.id and (claim = o.claim and worker_id = worker and state <> 'cancelled'
                                  and (errors -> -1 ->> 'at')::timestamptz = statement_timestamp()) is true offset 0) j,
    lateral (select coalesce((select group_name from conveyor.breakers where canary_id = o.id limit 1),
                             case when per_group then j.group_name else '__all__' end)
             from conveyor.breakers where (queue_name, job_name, group_name) = (queue, j.name, '__all__')
             offset 0) guarded (counted_for)
    where o.error is not null and o.is_own_fault is not true and counted_for is not null
    returning job_name, group_name)
  select array_agg(job_name), array_agg(group_name) into names, groups from (select distinct * from counted) targets;
  if names is null then
    return false;
  end if;

  with counting as materialized (
    select name, its_group, within, conveyor.has_failed_enough(queue, name, its_group, failures, within) as is_enough
    from unnest(names, groups) target (name, its_group), lateral (
      select failures, within from conveyor.breakers
      where (queue_name, job_name, group_name) = (queue, name, '__all__') offset 0) settings
    where (select canary_id from conveyor.breakers where (queue_name, job_name, group_name) = (queue, name, its_group)) is null
  ), forgotten as (
    delete from conveyor.breaker_failures where ctid = any (array(
      select old.ctid from counting, lateral (
        select ctid from conveyor.breaker_failures
        where (queue_name, job_name, group_name) = (queue, name, its_group) and failed_at < statement_timestamp() - within
        for update skip locked) old))
  ), checked as (
    -- Failures that other workers are committing may complete the count, so there is a check even if
    -- these do not. Such checks fall due together, ten times a second. Those of groups, which may be
    -- thousands, fall due once a second, so that the groups that must trip come first.
    insert into conveyor.breaker_checks (queue_name, job_name, group_name, due_at)
    select queue, name, its_group,
           case when is_enough then statement_timestamp() else date_bin(beat, statement_timestamp(), 'epoch') + beat end
    from counting, cast(case its_group when '__all__' then '100 ms' else '1 s' end as interval) beat)
  select bool_or(is_enough and its_group = '__all__') into is_tripping from counting;
  return is_tripping is true;
end $$;
revoke execute on function conveyor.count_failures(text,text,jsonb) from public;
comment on function conveyor.count_failures(text,text,jsonb) is 'conveyor-pg: private';

-- What each breaker of a queue should do next, if anything. It is inlined, so a caller pays only for
-- the rows that it asks for.
create function conveyor.breaker_steps(queue text)
returns table (job_name text, step text, retry_at timestamptz, group_name text, paused_at timestamptz)
language sql stable as $$
  select b.job_name, case
    when b.state = 'closed' then case when b.per_group = (b.group_name <> '__all__')
      and conveyor.has_failed_enough(queue, b.job_name, b.group_name, b.failures, b.within) then 'trip' end
    when b.state = 'open' then case when (b.retry_at > statement_timestamp()) is not true then 'test' end
    when canary.state = 'completed' then 'close'
    when b.canary_id = any (array(select job_id from conveyor.breaker_failures f
                                  where (f.queue_name, f.job_name, f.group_name) = (queue, b.job_name, b.group_name))) then 'trip'
    when canary.state = 'active' then null
    when canary.state in ('delayed', 'waiting-children') and conveyor.has_worked_up_to_a_wait(b.canary_id) then 'close'
    when canary.state = 'waiting' and (select true from conveyor.canaries where job_id = b.canary_id) then null
    else 'wait' end, b.retry_at, b.group_name, b.paused_at
  from conveyor.breaker_states b
  left join lateral (select state from conveyor.jobs where id = b.canary_id offset 0) canary on true
  where b.queue_name = queue
$$;

-- When a breaker of this queue next needs a look.
create function conveyor.next_breaker_look(queue text) returns timestamptz language plpgsql as $$
begin
  return least(
    (select due_at from conveyor.breaker_checks where queue_name = queue order by due_at limit 1),
    (select retry_at from conveyor.breakers where queue_name = queue and retry_at is not null order by retry_at limit 1));
end $$;

-- False only if a group has no unfinished job of this name. It gives up after 100 jobs of other names.
create function conveyor.may_have_jobs(queue text, wanted_name text, wanted_group text) returns boolean
language plpgsql stable as $$
begin
  return exists (
    select from unnest('{waiting,delayed,active,ordered,waiting-children}'::text[]) unfinished
    where (select bool_or(name = wanted_name) or count(*) = 100 from (
      select name from conveyor.grouped_jobs
      where (queue_name, stage, group_name, lane)
          = (queue, unfinished, wanted_group, case unfinished when 'waiting' then wanted_name else '' end)
      order by rank, id limit 100) first));
end $$;

-- Deletes a closed group's row, or else returns when it can.
create function conveyor.forget_group(b conveyor.breakers) returns timestamptz language plpgsql as $$
declare
  needed_until constant timestamptz := b.within + greatest(b.closed_at + b.ramp, (
    select failed_at from conveyor.breaker_failures
    where (queue_name, job_name, group_name) = (b.queue_name, b.job_name, b.group_name) order by failed_at desc limit 1));
begin
  if needed_until > statement_timestamp() then
    return needed_until;
  end if;
  delete from conveyor.breaker_failures
  where (queue_name, job_name, group_name) = (b.queue_name, b.job_name, b.group_name)
    and failed_at <= statement_timestamp() - b.within;
  delete from conveyor.breakers where (queue_name, job_name, group_name) = (b.queue_name, b.job_name, b.group_name);
  return null;
end $$;

-- Takes one breaker's next step, and returns whether it had one. The caller has locked its row.
create function conveyor.tend_breaker(b conveyor.breakers) returns boolean language plpgsql as $$
declare
  queue constant text := b.queue_name;
  is_group constant boolean := b.group_name <> '__all__';
  next_step text;
  opened_at timestamptz;
  next_look timestamptz;
begin
  select step, paused_at into next_step, opened_at from conveyor.breaker_steps(queue)
  where (job_name, group_name) = (b.job_name, b.group_name);
  -- Nothing announces that a job has come for it to try, or that its canary was cancelled or rescued.
  -- It looks for those less often as the outage goes on, and less often still if it is one of many groups.
  next_look := clock_timestamp() + least(b.cooldown * case when is_group then 16 else 1 end,
                                         greatest(least('1 s', b.cooldown), (clock_timestamp() - opened_at) / 10));
  if next_step is null then
    if (b.retry_at <= statement_timestamp()) is not true then
      return false;
    elsif opened_at is not null then
      b.retry_at := next_look;
    else
      b.retry_at := case when is_group then conveyor.forget_group(b) end;
      b.canary_id := null;  -- A TRUNCATE of the pauses leaves these set.
      b.cooldowns := null;
    end if;
  elsif not conveyor.try_lock_pause(queue, b.job_name, 'breaker', b.group_name)
      or next_step = 'test' and not pg_try_advisory_xact_lock(conveyor.canary_lock_key(queue)) then
    b.retry_at := clock_timestamp() + '100 ms';
  elsif next_step = 'test' and is_group and not conveyor.may_have_jobs(queue, b.job_name, b.group_name) then
    perform conveyor.lift_pauses(queue, b.job_name, b.group_name, 'the group has no jobs left to try',
                                 'breaker', false, 'breaker', null);
    return true;
  elsif next_step = 'test' then
    perform conveyor.act_as('breaker', null);
    b.canary_id := (conveyor.issue_canaries(queue, b.job_name, 1,
      (queue, b.job_name, 'breaker', null, 'breaker', opened_at, null, b.group_name)::conveyor.paused_groups))[1];
    b.retry_at := next_look;
    -- An attempt that was running when the breaker opened may have failed since. That is not the canary's failure.
    delete from conveyor.breaker_failures where (queue_name, job_name, group_name) = (queue, b.job_name, b.group_name);
    -- A name's pause and a group's would hold each other's canaries for ever, so the one out of date gives way.
    if b.canary_id is null and b.per_group <> is_group then
      perform conveyor.lift_pauses(queue, b.job_name, b.group_name, 'per_group has changed, and there is no job to try',
                                   'breaker', false, 'breaker', null);
      return true;
    end if;
  elsif next_step = 'close' then
    perform conveyor.lift_pauses(queue, b.job_name, b.group_name, format('the canary, job %s, completed', b.canary_id),
                                 'breaker', false, 'breaker', nullif(b.ramp, '0'));
    return true;
  else
    b.cooldowns := 1;  -- The step 'wait': the canary was snoozed, cancelled or itself at fault, and proved nothing.
    if next_step = 'trip' then
      -- One that trips again before it has been fully back for a window is still the same outage.
      b.trips := case when b.canary_id is not null or b.closed_at + b.ramp + b.within > clock_timestamp()
                      then b.trips + 1 else 1 end;
      b.cooldowns := 2 ^ least(b.trips - 1, 4);
      -- Release 0.1 stored the message after the type.
      perform conveyor.add_pause(queue, b.job_name, b.group_name, left(split_part(error, ': ', 1), 1000), null, 'breaker', 'breaker')
      from (select error from conveyor.breaker_failures
            where (queue_name, job_name, group_name) = (queue, b.job_name, b.group_name)
            order by failed_at desc limit 1) latest;
    end if;
    b.retry_at := clock_timestamp() + b.cooldown * b.cooldowns;
    b.canary_id := null;
    delete from conveyor.breaker_failures where (queue_name, job_name, group_name) = (queue, b.job_name, b.group_name);
  end if;
  update conveyor.breakers
  set (trips, retry_at, canary_id, cooldowns) = (b.trips, b.retry_at, b.canary_id, b.cooldowns)
  where (queue_name, job_name, group_name) = (queue, b.job_name, b.group_name);
  return next_step is not null;
end $$;

-- Locks a breaker's row, which it first adds for a group that has none. Returns null if it would have to wait.
create function conveyor.try_lock_breaker(queue text, name text, wanted_group text) returns conveyor.breakers
language plpgsql as $$
declare
  b conveyor.breakers;
begin
  if wanted_group <> '__all__' then
    select * into b from conveyor.breakers
    where (queue_name, job_name, group_name) = (queue, name, '__all__') for key share skip locked;
    if not found then
      return null;
    elsif not exists (select from conveyor.breakers where (queue_name, job_name, group_name) = (queue, name, wanted_group)) then
      perform conveyor.add_group_breaker(b, wanted_group) where conveyor.try_lock_pause(queue, name, 'breaker', wanted_group);
    end if;
  end if;
  select * into b from conveyor.breakers
  where (queue_name, job_name, group_name) = (queue, name, wanted_group) for no key update skip locked;
  return b;
end $$;

-- Looks at some of the breakers that need it, and returns whether there were any. It takes few steps,
-- as claims wait while those commit, and each pause that it writes is a subtransaction.
create or replace function conveyor.tend_breakers(queue text) returns boolean language plpgsql
security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s'
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
  batch constant integer := 16;
  target record;
  b conveyor.breakers;
  looks integer := 0;
  looks_before integer;
  steps integer := 0;
begin
  loop
    looks_before := looks;
    for target in
      with due as materialized (
        select job_name::text, group_name from conveyor.breakers where queue_name = queue and retry_at <= statement_timestamp()
        order by retry_at limit batch for no key update skip locked
      ), taken as (
        delete from conveyor.breaker_checks where ctid = any (array(
          select ctid from conveyor.breaker_checks where queue_name = queue and due_at <= statement_timestamp()
          order by due_at limit batch for update skip locked))
        returning job_name, group_name)
      select * from due union select * from taken
    loop
      b := conveyor.try_lock_breaker(queue, target.job_name, target.group_name);
      if b.queue_name is not null then
        steps := steps + conveyor.tend_breaker(b)::integer;
        looks := looks + 1;
      elsif exists (select from conveyor.breakers
                    where (queue_name, job_name, group_name) = (queue, target.job_name, '__all__')) then
        perform conveyor.check_breaker(queue, target.job_name, target.group_name);  -- It goes to the back of the line.
      else  -- These were counted while the breaker was being cleared.
        delete from conveyor.breaker_failures
        where (queue_name, job_name, group_name) = (queue, target.job_name, target.group_name);
      end if;
    end loop;
    exit when looks = looks_before or looks >= 200 or steps >= 32;
  end loop;
  return looks > 0;
end $$;
comment on function conveyor.tend_breakers(text) is 'conveyor-pg: private';

-- Gives jobs that are about to be claimed the options that their add left out and that the worker's
-- definitions have. Returns where the rows now are, for those that it changed.
create function conveyor.apply_definitions(job_options jsonb, taken tid[]) returns tid[] language plpgsql as $$
declare
  moved tid[];
begin
  with filled as (
    update conveyor.jobs j
    set (max_attempts, max_stalls, timeout, backoff, max_backoff) = (
      f.max_attempts, f.max_stalls, f.timeout, f.backoff, f.max_backoff)
    from (select ctid as location, after.*
          from conveyor.jobs old, lateral (
            select coalesce(case when has_default_attempts then max_attempts end, old.max_attempts),
                   coalesce(case when has_default_stalls then max_stalls end, old.max_stalls),
                   coalesce(old.timeout, make_interval(secs => timeout)),
                   coalesce(old.backoff, make_interval(secs => backoff)),
                   coalesce(old.max_backoff, make_interval(secs => max_backoff))
            from jsonb_to_record(job_options -> old.name) defined (
              max_attempts integer, max_stalls integer, timeout float8, backoff float8, max_backoff float8)
          ) after (max_attempts, max_stalls, timeout, backoff, max_backoff)
          where ctid = any (taken)) f
    where j.ctid = f.location
      and (j.max_attempts, j.max_stalls, j.timeout, j.backoff, j.max_backoff)
          is distinct from (f.max_attempts, f.max_stalls, f.timeout, f.backoff, f.max_backoff)
    returning j.ctid)
  select array_agg(ctid) into moved from filled;
  return moved;
end $$;

-- It is not inlined, so a claim of jobs that have none of these does not prepare it. Release 0.1 never
-- claims a job that expires.
create function conveyor.claim_details(meta jsonb, dedup_key text, expires_at timestamptz) returns text
language plpgsql stable as $$
begin
  return jsonb_strip_nulls(jsonb_build_object('meta', meta, 'dedup_key', dedup_key, 'expires_at',
    case when expires_at < '9001-01-01T00:00Z' then extract(epoch from expires_at) end))::text;
end $$;

-- Starts the jobs that a claim has locked, and completes those of `ids` that this worker still owns and nobody
-- else has locked. Returns the fields of each that it started, and a null for each that it completed.
--
-- `ids` are in order, so width_bucket() finds a job's place by bisection. `results` is null when no job returned anything.
create function conveyor.write_jobs(
  worker text, taken tid[], started timestamptz, job_options jsonb,
  ids bigint[] default null, claims bigint[] default null, results jsonb default null
) returns text[] language plpgsql as $$
declare
  started_epoch constant text := date_part('epoch', started);
  is_unwatched constant boolean := conveyor.is_unwatched();
  written text[];
begin
  if job_options is not null then
    taken := taken || conveyor.apply_definitions(job_options, taken);
  end if;
  -- A reply is one value, so it carries small payloads only. Each travels as a string, which
  -- lets one that Python cannot decode fail alone. concat() is faster than json_build_array().
  with updated as (
    update conveyor.jobs
    set state = case when state = 'active' then conveyor.constant_state('completed') else conveyor.constant_state('active') end,
        worker_id = worker,
        claim = case when state = 'active' then claim else claim + 1 end,
        attempt = case when state = 'active' then attempt else least(attempt, 1000000000) + 1 end,
        started_at = case when state = 'active' then started_at else started end,
        finished_at = case when state = 'active' then statement_timestamp() end,
        result = case when results is not null and state = 'active' then nullif(results -> (width_bucket(id, ids) - 1), 'null') end,
        quiet_toggle = quiet_toggle <> (is_unwatched and (parent_id is null and is_key_shared is not true or state <> 'active'))
    where ctid = any (taken || array(
      select ctid from conveyor.jobs
      where id = any (ids) and (state = 'active' and claim = claims[width_bucket(id, ids)] and worker_id = worker) is true
      for no key update skip locked))
    returning case when finished_at is null then concat_ws(',', priority, id, claim, to_json(name::text), attempt, max_attempts,
      stalls, max_stalls, date_part('epoch', created_at), date_part('epoch', run_at),
      started_epoch, coalesce(date_part('epoch', timeout)::text, '0'), coalesce(parent_id::text, '0'),
      case when errors is null and progress is null and on_child_failure is null
            and pg_column_compression(data) is null and pg_column_size(data) <= 8192
           then to_json(data::text) else 'null' end,
      case when dedup_key is not null or expires_at is not null then conveyor.claim_details(meta, dedup_key, expires_at)
           when meta is not null then '{"meta":' || meta::text || '}'
           when group_name is not null then 'null' end,
      to_json(group_name), case when ordered then 'true' end) end as fields)
  select array(select fields from updated) into written;
  return written;
end $$;

-- The started jobs as JSON arrays, with commas between them.
create function conveyor.started_jobs(written text[]) returns text language sql stable
  return '[' || array_to_string(written, '],[') || ']';

create function conveyor.start_jobs(who conveyor.claimant, taken tid[], started timestamptz) returns text language sql
  return conveyor.started_jobs(conveyor.write_jobs(who.worker, taken, started, who.job_options));

-- Returns whether every one was recorded.
create or replace function conveyor.complete_jobs(worker text, ids bigint[], claims bigint[], results jsonb) returns boolean language plpgsql as $$
begin
  return cardinality(conveyor.write_jobs(worker, '{}', null, null, ids, claims, results)) = cardinality(ids);
end $$;

-- The first tickets that a worker may take, from a place in the line and up to the priority `worst`.
-- `gated` names are left out too. With `locks`, it takes each one's group's lock, or else skips the ticket.
create function conveyor.next_tickets(
  who conveyor.claimant, gated text[], from_priority integer, from_turn float8, worst bigint, wanted integer, locks boolean
) returns conveyor.tickets[] language plpgsql as $$
declare
  queue constant text := who.queue;
  takes_all constant boolean := who.handled is null and who.held = '{}' and gated = '{}';
  stretch constant integer := case when not takes_all then 200 + 4 * wanted end;
  found_now conveyor.tickets[] := array(
    select ticket from (
      select t as ticket, name, group_name from conveyor.tickets t
      where queue_name = queue and (priority, turn) >= (from_priority, from_turn) and priority <= worst
      order by priority, turn limit stretch) line
    where case when not takes_all and (name = any (gated) or not conveyor.takes_name(who, name)) then false
               else not locks or pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, group_name)) end
    limit wanted);
begin
  if takes_all or cardinality(found_now) = wanted then
    return found_now;
  elsif (select turn from conveyor.tickets
         where queue_name = queue and (priority, turn) >= (from_priority, from_turn) and priority <= worst
         order by priority, turn offset stretch limit 1) is null then
    return found_now;
  end if;
  -- Too many are in the way, so it merges the line of each name. It finds the names from their newest
  -- tickets, as dead ones lie before the oldest.
  return array(
    with recursive names (name) as (
      (select name from conveyor.tickets where queue_name = queue order by name desc, priority desc, turn desc limit 1)
      union all
      select (select t.name from conveyor.tickets t where queue_name = queue and t.name < names.name
              order by t.name desc, priority desc, turn desc limit 1)
      from names where name is not null)
    select ticket from (
      select ticket, group_name
      from (select name from names where name <> all (gated) and conveyor.takes_name(who, name) offset 0) taken, lateral (
        select t as ticket, priority, turn, group_name from conveyor.tickets t
        where queue_name = queue and (t.name, priority, turn) >= (taken.name, from_priority, from_turn) and t.name <= taken.name
        order by t.name, priority, turn limit 2 * wanted) of_name
      where priority <= worst order by priority, turn offset 0) line
    where not locks or pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, group_name))
    limit wanted);
end $$;

-- Deletes the groups' tickets of one priority, from `since` to `back`, and returns what each of their lanes
-- offers: its next `share` jobs, and one more if it has any. Of the tickets further back, it takes only
-- those that may lead to a group's oldest jobs, and no job `may_start` that one of the rest could precede.
-- `place` is a group's position in `groups`.
--
-- A lane that is paused, or is gathering a batch, offers nothing except a row with no job if that will end by
-- itself. One snapshot reads the pauses and the ordered heads, so a head that fails is seen together with its hold.
-- Expired jobs are left out. That may leave their lane with no ticket, until their end leaves a check.
create function conveyor.redeem_tickets(
  who conveyor.claimant, groups text[], level integer, since float8, back float8, share integer
) returns table (
  place bigint, name text, ordered boolean, first_id bigint, turn float8, paused_until timestamptz,
  priority integer, id bigint, location tid, may_start boolean
) language plpgsql as $$
#variable_conflict use_column
declare
  queue constant text := who.queue;
  takes_all constant boolean := who.handled is null and who.held = '{}';
begin
  return query
    with redeemed as materialized (
      select * from (
        select *, row_number() over oldest_first as nth,
               nth_value(case when turn > back then first_id end, share + 2) over oldest_first as unread_id
        from (select place, name, ordered, min(turn) as turn,
                     case when who.batches is not null and conveyor.may_be_gathering(queue, groups[place]) then 0
                          else min(first_id) end as first_id,
                     case when not who.is_lifo then 8 * share * max(stride)::bigint end as span,
                     array_agg(location) as locations
              from unnest(groups) with ordinality line (its_group, place), lateral (
                select * from conveyor.tickets_of(queue, its_group, level, since) limit 200000) own
              where takes_all or conveyor.takes_name(who, name)
              group by 1, 2, 3) lanes
        window oldest_first as (partition by place order by turn <= back, first_id
                                rows between unbounded preceding and unbounded following)) ranked
      where turn <= back or nth <= share + 1
    ), deleted as (
      delete from conveyor.tickets where ctid = any (array(select unnest(locations) from redeemed)))
    select place, lane.name, lane.ordered, first_id, turn, ends_at, next.rank, next.id, next.location,
           next.rank = level and (next.id > unread_id and not who.is_lifo) is not true
    from redeemed lane,
    lateral (select coalesce(
               case when (select min(group_name) from conveyor.paused_groups) is not null then (
                 select coalesce(expires_at, 'infinity') from conveyor.group_pauses_covering(queue, lane.name, groups[lane.place])
                 limit 1) end,
               case when who.batches is not null and not lane.ordered
                    then conveyor.gathers_until(queue, who.batches, lane.name, groups[lane.place]) end) offset 0) its_pause (ends_at),
    lateral (
      -- An index scan checks every entry to the end of its page, unless a bound stops it. So the stretch
      -- that should hold the next jobs is read first. The second scan goes on into worse priorities.
      (select * from (
         (select rank, id, location, expires_at from conveyor.grouped_jobs j
          where (queue_name, stage, group_name, j.lane, rank) = (queue, 'waiting', groups[lane.place], lane.name, level)
            and id >= first_id and id < first_id + span
          order by id limit share + 1)
         union all
         (select rank, id, location, expires_at from conveyor.grouped_jobs j
          where (queue_name, stage, group_name, j.lane, rank) = (queue, 'waiting', groups[lane.place], lane.name, level)
            and id >= first_id and who.is_lifo
          order by id desc limit share + 1)
         union all
         (select rank, id, location, expires_at from conveyor.grouped_jobs j
          where (queue_name, stage, group_name, j.lane) = (queue, 'waiting', groups[lane.place], lane.name)
            and (rank, id) >= (level, case when who.is_lifo then 9223372036854775807 else first_id + coalesce(span, 0) end)
          order by rank, id limit share + 1)) unordered
       where ends_at is null and not lane.ordered limit share + 1)
      union all
      select priority, id, location, expires_at
      from (select * from conveyor.ordered_head(queue, groups[lane.place]) where ends_at is null and lane.ordered offset 0) head
      where (head.state, head.name, head.priority) = ('waiting', lane.name, level)
      union all
      select null, null, null, null where isfinite(ends_at)) next
    where not conveyor.is_expired('waiting', next.expires_at)
    order by place, next.rank, conveyor.place_for(who, next.id);
end $$;

-- Locks and starts jobs that have been chosen, and charges their gates. A job that someone has locked is
-- left, and its group gets a check.
create function conveyor.start_chosen(
  who conveyor.claimant, rules conveyor.group_rules, chosen tid[], groups text[], gates conveyor.gate[],
  out claimed text, out started integer, out full_names text[], out wait float8
) language plpgsql as $$
declare
  moment constant timestamptz := clock_timestamp();  -- after the end of every job that has made room for these
  taken tid[];
  names text[];
  missed text[];
  charged record;
begin
  select array_agg(locked.ctid) filter (where locked.ctid = location), array_agg(name) filter (where locked.ctid = location),
         array_agg(its_group) filter (where locked.ctid = location),
         array_agg(its_group) filter (where locked.ctid is distinct from location)
  into taken, names, groups, missed
  from unnest(chosen, groups) given (location, its_group) left join lateral (
    select ctid, name::text from conveyor.jobs j where ctid = location and conveyor.may_take(who, j)
    for update skip locked) locked on true
  where location is not null;
  if missed is not null then
    perform conveyor.recheck_groups_at(who.queue, missed, array_fill(moment + '0.5 s', array[cardinality(missed)]));
  end if;
  if gates is not null then
    charged := conveyor.charge_gates(who.queue, gates, coalesce(names, '{}'), groups, moment);
    full_names := charged.full_names;
    wait := charged.wait;
  end if;
  if rules.has_ramps then  -- A group's ramp begins with its first job.
    update conveyor.ramps set started_at = moment where ctid = any (array(
      select ramp.ctid from unnest(names, groups) starting (name, its_group), lateral (
        select ctid from conveyor.ramps
        where (queue_name, group_name) = (who.queue, its_group) and (job_name in (name, '__all__') and started_at is null) is true
        for update skip locked) ramp));
  end if;
  started := coalesce(cardinality(taken), 0);
  claimed := case when started > 0 then conveyor.start_jobs(who, taken, moment) end;
end $$;

-- Whether a group has a better job than this worker's, which only a rival can start. The last of the group's
-- room is then left to it, or else the worker whose jobs end would refill that room for ever. This does for a
-- group's limit what share_room does for a queue's, but writes no note, as there may be a million groups.
create function conveyor.owes_rival(who conveyor.claimant, wanted text, own_priority integer, own_id bigint)
returns boolean language plpgsql as $$
begin
  return exists (
    select from conveyor.lanes_of(who.queue, wanted) lane
    where (priority, first_id) < (own_priority, own_id) and name <> all (who.handled) and not conveyor.is_held_for(who, name)
      and not exists (select from conveyor.group_pauses_covering(who.queue, lane.name, wanted) offset 0)
      and exists (select from conveyor.served_queues w
                  where queue_name = who.queue and expires_at > statement_timestamp() and revision > 1
                    and (job_names is null or lane.name = any (job_names)) and not paused_locally
                    and not exists (select from conveyor.worker_pauses where worker_id = w.worker_id offset 0) offset 0));
end $$;

-- Gives each of the groups one turn: up to `share` of its jobs of one priority, oldest first, and `free`
-- in all. Each lane that has more gets a new ticket. If its group has had a job, that goes to the back of
-- the line, at `back` and in the order of `groups`. `name_gates` are the gates of `names`, and that of
-- any other name is read when a job of it turns up.
--
-- A group needs only one ticket there. Those of its other lanes are put further back, so that a turn
-- does not rewrite them all, and they matter only if that first lane's name cannot be taken.
create function conveyor.serve_groups(
  who conveyor.claimant, rules conveyor.group_rules, groups text[], level integer, since float8, back float8,
  share integer, free integer, names text[], name_gates conveyor.gate[],
  out claimed text, out started integer, out full_names text[], out wait float8
) language plpgsql as $$
declare
  queue constant text := who.queue;
  further constant float8 := least(10, greatest(1, 8 * (back - since)));
  gates conveyor.gate[];
  gate conveyor.gate;
  allowed integer[];  -- for each gate, how many jobs it allowed when this call began
  room integer[];     -- for each gate, how many of those are left
  -- The groups' own gates come first, each at its group's place. The rest are found by their keys.
  own_count integer := 0;
  keys text[];
  -- The positions in `gates` of those that bind the job at hand.
  of_group integer;
  of_name integer;
  of_lane integer;
  binding integer;
  job record;
  place bigint := 0;  -- of that job's group in `groups`
  given integer;      -- how many jobs that group has had in this turn
  next_turn float8;
  chosen tid[] := '{}';
  chosen_groups text[] := '{}';
  left_over conveyor.tickets[] := '{}';
  to_check text[] := '{}';
  check_times timestamptz[] := '{}';
begin
  if rules.has_limits then
    rules.has_limits := conveyor.may_be_limited(queue, groups);
  end if;
  if rules.has_ramps then
    rules.has_ramps := exists (select from unnest(groups) wanted, lateral (
      select from conveyor.ramps where (queue_name, group_name) = (queue, wanted) offset 0) ramp);
  end if;
  if rules.has_limits or rules.has_ramps then
    gates := conveyor.group_gates(queue, groups, rules.has_ramps, clock_timestamp());
    own_count := cardinality(groups);
  end if;
  gates := gates || name_gates;
  if gates is not null then
    select array_agg(allowance), array_agg(array[job_name, group_name]::text) filter (where ordinality > own_count)
    into allowed, keys from unnest(gates) with ordinality;
    room := allowed;
  end if;

  for job in select * from conveyor.redeem_tickets(who, groups, level, since, back, share) loop
    if job.id is null then  -- The lane is held up by something that will end by itself.
      to_check := to_check || groups[job.place];
      check_times := check_times || job.paused_until;
      continue;
    elsif job.place <> place then
      place := job.place;
      given := 0;
      next_turn := back + place * 1e-6::float8;
    end if;
    if rules.has_name_gates and job.name <> all (names) then
      names := names || job.name;
      foreach gate in array conveyor.gates(queue, array[job.name], clock_timestamp()) loop
        gates := gates || gate;
        keys := keys || array[job.name, '__all__']::text;
        allowed := allowed || gate.allowance;
        room := room || gate.allowance;
      end loop;
    end if;
    if gates is not null then
      of_group := case when own_count > 0 then place end;
      of_name := own_count + array_position(keys, array[job.name, '__all__']::text);
      of_lane := own_count + array_position(keys, array[job.name, groups[place]]::text);
      if rules.has_rivals and room[of_group] = 1 and given < share and conveyor.owes_rival(who, groups[place], job.priority, job.id) then
        room[place] := 0;
        allowed[place] := 0;
        to_check := to_check || groups[place];  -- in case the rival goes away
        check_times := check_times || (clock_timestamp() + '1 s');
      end if;
      -- A lane that was full already gets no ticket. Whatever makes room will issue one.
      continue when allowed[of_group] = 0 or allowed[of_lane] = 0;
    end if;
    if given < share and free > 0 and job.may_start
       and (gates is null or least(room[of_group], room[of_name], room[of_lane], 1) > 0) then
      chosen := chosen || job.location;
      chosen_groups := chosen_groups || groups[place];
      given := given + 1;
      free := free - 1;
      if gates is not null then
        foreach binding in array array_remove(array[of_group, of_name, of_lane], null) loop
          room[binding] := room[binding] - 1;
        end loop;
      end if;
    else
      left_over := left_over || row(
        case when job.priority <> level then back when given = 0 then job.turn else next_turn end,
        case when who.is_lifo and job.priority = level and not job.ordered then job.first_id else job.id end,
        job.priority, job.ordered, queue, groups[place], job.name,
        least(1000000000, 1 + abs(job.id - job.first_id) / greatest(given, 1)))::conveyor.tickets;
      if given > 0 and room[of_name] is distinct from 0 then
        next_turn := back + further;
      end if;
    end if;
  end loop;

  if left_over <> '{}' then
    -- A gate may have refused one lane before the group had a job from another.
    insert into conveyor.tickets
    select case when gates is not null and min(turn) < back and group_name = any (chosen_groups)
                then back + array_position(groups, group_name) * 1e-6::float8 else min(turn) end,
           min(first_id), priority, ordered, queue, group_name, name, max(stride) from unnest(left_over)
    group by priority, ordered, group_name, name;
  end if;
  if to_check <> '{}' then
    perform conveyor.recheck_groups_at(queue, to_check, check_times);
  end if;
  select * into claimed, started, full_names, wait
  from conveyor.start_chosen(who, rules, chosen, chosen_groups, gates);
end $$;

-- Starts the canaries that have a group, one by one. A pass gets its job past one pause, and past no
-- limit and no earlier ordered job. `wait` is 0 if another claim had one's group.
create function conveyor.serve_canaries(
  who conveyor.claimant, rules conveyor.group_rules, free integer, out claimed text, out started integer, out wait float8
) language plpgsql as $$
declare
  canary record;
  moment timestamptz;
  gates conveyor.gate[];
  is_allowed boolean;
  full_names text[] := '{}';
  one record;
begin
  started := 0;
  for canary in
    select pass, job.* from conveyor.canaries pass, lateral (
      select name::text, group_name from conveyor.jobs j
      where id = pass.job_id and (state = 'waiting' and group_name is not null and conveyor.may_take(who, j)
                                  and (who.handled is null or name = any (who.handled))) is true offset 0) job
    where pass.queue_name = who.queue and pass.group_name is not null
  loop
    exit when started = free or '__all__' = any (full_names);
    continue when canary.name = any (full_names);
    if not pg_try_advisory_xact_lock(conveyor.group_lock_key(who.queue, canary.group_name)) then
      -- This claim may yet get the lock and drop a paused group's tickets, and then none would come here again.
      perform conveyor.recheck_groups(who.queue, canary.group_name);
      wait := 0;
      continue;
    end if;
    moment := clock_timestamp();
    gates := conveyor.group_gates(who.queue, array[canary.group_name], rules.has_ramps, moment)
          || case when rules.has_name_gates then conveyor.gates(who.queue, array[canary.name, '__all__'], moment) end;
    is_allowed := not exists (select from unnest(gates) where allowance = 0 and job_name in (canary.name, '__all__'));
    full_names := full_names || array(select job_name from unnest(gates) where allowance = 0 and group_name = '__all__');
    select * into one from conveyor.start_chosen(who, rules, array(
      select j.ctid from conveyor.jobs j, lateral (
        select from conveyor.canaries where job_id = j.id for update skip locked) still_issued
      where id = (canary.pass).job_id and (
        is_allowed and state = 'waiting' and conveyor.pass_frees(canary.pass, name, j.group_name)
        and (not ordered or id = (select id from conveyor.ordered_head(who.queue, j.group_name)))) is true),
      array[canary.group_name], gates);
    wait := least(wait, one.wait);
    if one.started > 0 then
      perform conveyor.spend_passes(array[(canary.pass).job_id]);
      claimed := concat_ws(',', claimed, one.claimed);
      started := started + 1;
    end if;
  end loop;
end $$;

-- Starts jobs that have no group, up to the priority `worst`. `started` is null if another worker is admitting.
create function conveyor.serve_ungrouped(
  who conveyor.claimant, is_gated boolean, wanted integer, worst bigint, last_priority integer, last_id bigint,
  out claimed text, out started integer, out wait float8
) language plpgsql as $$
declare
  taken tid[] := '{}';
  moment timestamptz;
  gathering_for float8;
begin
  if who.batches is not null then
    select * into who.handled, gathering_for from conveyor.gathered_names(who);
  end if;
  if is_gated then
    select * into taken, moment, wait from conveyor.admit_jobs(who, wanted, last_priority, last_id, worst);
  elsif '__all__' <> all (who.held) then
    taken := conveyor.lock_next_jobs(who, '{}', wanted, last_priority, last_id);
    if worst < 2147483647 and taken <> '{}' then
      started := cardinality(taken);
      taken := array(select ctid from conveyor.jobs where ctid = any (taken) and priority <= worst);
      perform conveyor.wake(who.queue) where cardinality(taken) < started;  -- Others may have skipped the rest.
    end if;
    moment := clock_timestamp();
  end if;
  wait := least(wait, gathering_for);
  started := cardinality(taken);
  claimed := case when started > 0 then conveyor.start_jobs(who, taken, moment) end;
end $$;

-- How many grouped jobs the queue's own limit or ramp has room for, of which the first is this ticket's.
create function conveyor.room_for_ticket(
  who conveyor.claimant, first conveyor.tickets, wanted integer, out room integer, out wait float8
) language plpgsql as $$
declare
  moment constant timestamptz := clock_timestamp();
  gate constant conveyor.gate[] := conveyor.gates(who.queue, '{__all__}', moment);
  allowance constant integer := (gate[1]).allowance;
begin
  room := least(wanted, allowance);
  if allowance is not null and conveyor.has_choosy_workers(who.queue, moment) then
    select * into room, wait from conveyor.share_room(who, who.worker || ' groups', array_fill(
      row(first.priority, first.first_id, first.name, null)::conveyor.candidate, array[greatest(room, 1)]), allowance);
  end if;
  if allowance = 0 then
    wait := least(wait, (conveyor.charge_gates(who.queue, gate, '{}', null, moment)).wait);
  end if;
end $$;

-- `ticket_cursor` is [priority, turn], where the worker's last claim found the line to begin. Like the
-- cursor in claim.sql, it skips dead index entries and is trusted within its own priority only.
--
-- `claimed` is as from start_jobs, and `started` is null for "cannot tell now". `wait` is the seconds until
-- it is worth asking again, and 0 if another claim is serving the groups that come next.
create function conveyor.take_turns(
  who conveyor.claimant, is_gated boolean, slots integer, last_priority integer, last_id bigint,
  inout ticket_cursor float8[], out claimed text, out started integer, out wait float8
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  queue constant text := who.queue;
  best constant integer := -2147483648;
  worst constant integer := 2147483647;
  -- Dropping the tickets of a great many blocked groups is spread over calls, as a pause waits for each.
  stop_at constant timestamptz := clock_timestamp() + '50 ms';
  rules conveyor.group_rules;
  has_canaries boolean;
  ungrouped_turn float8;
  ungrouped_level integer;  -- No job without a group can start at a better priority than this.
  has_ungrouped boolean;    -- Some may be left at that priority.
  gated text[] := '{}';     -- the names that have reached their limits
  names text[];
  name_gates conveyor.gate[];
  level integer := ticket_cursor[1];  -- the priority that is being served
  since float8 := ticket_cursor[2];   -- the turn from which the line is read
  is_from_head boolean := ticket_cursor is null;
  first conveyor.tickets;
  line conveyor.tickets[];
  extra_places integer := 0;  -- how many more tickets to read than the free slots need
  is_whole_line boolean;
  groups text[];
  turns float8[];
  free integer;
  turn_size integer;  -- how many jobs a turn is, when the line is long
  places integer;     -- how many tickets to read
  share integer;      -- how many jobs each group gets in this round
  ahead integer;      -- how many of the groups come before the jobs that have none
  back float8;        -- the turn of a ticket that goes to the back of the line now
  part record;
begin
  begin
    lock table conveyor.paused_groups, conveyor.group_limits in access share mode nowait;
  exception when lock_not_available then
    return;
  end;
  if not pg_try_advisory_xact_lock_shared(conveyor.group_barrier_lock_key(queue))
     or is_gated and not pg_try_advisory_xact_lock(conveyor.admission_lock_key(queue)) then
    return;
  end if;
  select is_gated, exists (select from conveyor.group_limits where queue_name = queue),
         exists (select from conveyor.ramps where queue_name = queue),
         exists (select from conveyor.canaries where queue_name = queue and group_name is not null),
         coalesce((select turn from conveyor.ungrouped_turns where queue_name = queue), 0)
  into rules.has_name_gates, rules.has_limits, rules.has_ramps, has_canaries, ungrouped_turn;
  if who.handled is not null and (rules.has_limits or rules.has_ramps) then
    rules.has_rivals := exists (select from conveyor.served_queues where queue_name = queue
                                and (job_names <@ who.handled) is not true and expires_at > statement_timestamp());
  end if;
  if is_gated and rules.has_ramps then
    perform conveyor.advance_ramps(who, clock_timestamp());
  end if;
  started := 0;
  ticket_cursor := array[best, 0];  -- It is never null after a claim, which tells the worker of the groups.
  if has_canaries then
    select * into claimed, started, wait from conveyor.serve_canaries(who, rules, slots);
  end if;
  -- The cursor is no use if a ticket has a better priority.
  if is_from_head or conveyor.next_tickets(who, gated, best, 0, level - 1::bigint, 1, false) <> '{}' then
    is_from_head := true;
    level := best;
    since := 0;
  end if;

  while started < slots loop
    -- Find the front of the line, and first start any jobs with no group that have a better priority.
    first := case when '__all__' <> all (who.held) then (conveyor.next_tickets(
      who, gated, level, since, case when is_from_head then worst else level end, 1, false))[1] end;
    if first.turn is null and not is_from_head then
      is_from_head := true;
      level := best;
      since := 0;
      continue;
    elsif first.turn is null or first.priority is distinct from ungrouped_level then
      if first.turn is null or conveyor.can_take_better(who, '{}', first.priority)
         or is_gated and exists (select from conveyor.canaries where queue_name = queue and group_name is null) then
        part := conveyor.serve_ungrouped(
          who, is_gated, slots - started, coalesce(first.priority - 1::bigint, worst), last_priority, last_id);
        claimed := coalesce(claimed || ',' || part.claimed, claimed, part.claimed);
        started := started + part.started;
        wait := least(wait, part.wait);
      end if;
      exit when first.turn is null or started = slots;
      ungrouped_level := first.priority;
      has_ungrouped := true;
    end if;
    level := first.priority;
    since := least(first.turn, date_part('epoch', clock_timestamp()));
    -- If it moved past a name that waits for room, the jobs with no group would get all of that room.
    if gated = '{}' then
      ticket_cursor := array[level, since];
    elsif not exists (select from conveyor.first_before(queue, level + 1::bigint)) then
      ticket_cursor := array[level, since];
    end if;
    if extra_places > 100 and clock_timestamp() > stop_at then
      wait := 0.001;
      exit;
    end if;

    -- Lock the groups at the front, and divide the free slots among them.
    free := slots - started;
    if is_gated then
      part := conveyor.room_for_ticket(who, first, free);
      free := part.room;
      wait := least(wait, part.wait);
      exit when free = 0;
    end if;
    -- Only a ticket that has been served has a stride, so its age is the time that a round has taken.
    turn_size := case when started = 0 and first.stride is not null and not (first.ordered or is_gated or rules.has_limits)
                       and since > date_part('epoch', clock_timestamp()) - 0.2 then greatest(1, least(4, free / 8)) else 1 end;
    places := (free + turn_size - 1) / turn_size + extra_places;
    line := conveyor.next_tickets(who, gated, level, since, level, places, true);
    if line = '{}' then
      wait := 0;
      exit;
    end if;
    select array_agg(group_name), array_agg(turn) into groups, turns
    from (select group_name, min(turn) as turn from unnest(line) group by 1 order by 2) firsts;
    back := date_part('epoch', clock_timestamp());
    is_whole_line := cardinality(line) < places or (line[cardinality(line)]).turn > back + 0.1;
    share := case when is_whole_line then greatest(1, free / cardinality(groups)) else turn_size end;

    -- The jobs with no group get a share if their turn has come. They lock the name '', which no group has.
    ahead := width_bucket(ungrouped_turn, turns);
    if has_ungrouped and ahead < free and (ahead < cardinality(groups) or is_whole_line) then
      has_ungrouped := last_id > 0 or (select priority from conveyor.first_before(queue, level + 1::bigint)) is not null;
      share := case when has_ungrouped and is_whole_line then greatest(1, free / (cardinality(groups) + 1)) else share end;
      if has_ungrouped and is_gated and ahead > 0 then
        groups := groups[:ahead];  -- Room under a limit may be scarce, so those that are ahead go first.
      elsif has_ungrouped and pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, '')) then
        part := conveyor.serve_ungrouped(who, is_gated, share, level, last_priority, last_id);
        claimed := coalesce(claimed || ',' || part.claimed, claimed, part.claimed);
        started := started + part.started;
        free := free - part.started;
        wait := least(wait, part.wait);
        has_ungrouped := part.started = share;
        if part.started > 0 then
          ungrouped_turn := back + (ahead + 0.5) * 1e-6;
          insert into conveyor.ungrouped_turns values (queue, ungrouped_turn)
          on conflict (queue_name) do update set turn = excluded.turn;
        end if;
        continue when free = 0;
      end if;
    elsif has_ungrouped and ahead < cardinality(groups) then
      groups := groups[:ahead];  -- If those that are ahead prove to be blocked, the jobs with no group are next.
    end if;

    -- Serve the groups.
    if is_gated then
      names := array(select name from unnest(line) union select '__all__');
      name_gates := conveyor.gates(queue, names, clock_timestamp());
      share := least(share, (select min(greatest(1, allowance / cardinality(groups))) from unnest(name_gates)));
    end if;
    part := conveyor.serve_groups(who, rules, groups, level, since, back, share, free, names, name_gates);
    claimed := coalesce(claimed || ',' || part.claimed, claimed, part.claimed);
    started := started + part.started;
    wait := least(wait, part.wait);
    gated := gated || part.full_names;
    -- While it finds nothing but blocked groups, it reads ever more of the line at once.
    extra_places := case when part.started = 0 then least(2 * extra_places + 8, 1000) else 0 end;
  end loop;
end $$;
revoke execute on function conveyor.take_turns(conveyor.claimant,boolean,integer,integer,bigint,double precision[]) from public;
comment on function conveyor.take_turns(conveyor.claimant,boolean,integer,integer,bigint,double precision[]) is 'conveyor-pg: private';

create function conveyor.batch_rule(batches jsonb, name text) returns table (size integer, wait interval)
language sql immutable as $$
  select (rule -> 0)::integer, (rule -> 1)::float8 * interval '1 s'
  from (select coalesce(batches -> name, batches -> '__all__')) given (rule)
$$;

-- When the wait ends for the jobs of one name and one group (or none), if they are too few to start before
-- then: never, if there are none. It counts from the newest, as dead entries lie before the oldest.
create function conveyor.gathers_until(queue text, batches jsonb, wanted text, its_group text) returns timestamptz
language plpgsql stable as $$
declare
  rule record;
  reach integer;
  waiting integer;
  ends_at timestamptz;
begin
  select * into rule from conveyor.batch_rule(batches, wanted) where wait > '0';
  if not found then
    return null;
  end if;
  foreach reach in array array[1, rule.size] loop  -- In a backlog, even the newest has waited long enough.
    select count(*), coalesce(min(run_at), 'infinity') + rule.wait into waiting, ends_at from (
      (select run_at from conveyor.jobs
       where its_group is null and (queue_name, state, name, num_nonnulls(group_name)) = (queue, 'waiting', wanted, 0)
       order by priority desc, id desc limit reach)
      union all
      (select run_at from conveyor.grouped_jobs
       where (queue_name, stage, group_name, lane) = (queue, 'waiting', its_group, wanted)
       order by rank desc, id desc limit reach)) newest;
    if waiting = rule.size or ends_at <= statement_timestamp() then
      return null;
    end if;
    exit when waiting = 0;
  end loop;
  return ends_at;
end $$;

-- The names whose jobs with no group need not go on waiting (null for every name), and the seconds until
-- there is another. A held name starts only canaries, and those do not wait.
create function conveyor.gathered_names(who conveyor.claimant, out names text[], out wait float8)
language plpgsql as $$
begin
  if who.handled is null and (who.batches -> '__all__' -> 1)::float8 = 0 then
    return;
  end if;
  select coalesce(array_agg(name) filter (where ends_at is null), '{}'),
         date_part('epoch', nullif(min(ends_at), 'infinity') - statement_timestamp()) into names, wait
  from (select name, case when who.batches ?| array[name, '__all__'] and not conveyor.is_held_for(who, name)
                          then conveyor.gathers_until(who.queue, who.batches, name, null) end
        from unnest(coalesce(who.handled, array(select name from conveyor.waiting_heads(who.queue)))) name
        offset 0) looked (name, ends_at);
end $$;

-- A lane that is gathering has a check in place of a ticket, so a later ticket may miss its oldest jobs.
create function conveyor.may_be_gathering(queue text, wanted text) returns boolean language plpgsql stable as $$
begin
  return (select due_at from conveyor.first_check(queue, wanted, '-infinity')) is not null;
end $$;

-- Starts up to `missing` more jobs of one name and priority for each of some groups, which this claim has just
-- served. A lane that was left too short to start has lost its ticket, so each gets a new one first.
create function conveyor.fill_group_batches(
  who conveyor.claimant, is_gated boolean, groups text[], first_ids bigint[], level integer, missing integer,
  ticket_cursor float8[], out claimed text, out started integer, out wait float8
) language plpgsql as $$
declare
  names constant text[] := who.handled || '{__all__}';
  free integer := missing * cardinality(groups);
  ticket conveyor.tickets;
  part record;
begin
  with issued as (
    insert into conveyor.tickets as t (queue_name, group_name, name, priority, ordered, first_id)
    select who.queue, unnest(groups), names[1], level, false, unnest(first_ids) returning t)
  select (t).* into ticket from issued limit 1;
  if is_gated then
    select * into free, wait from conveyor.room_for_ticket(who, ticket, free);
  end if;
  part := conveyor.serve_groups(
    who, (is_gated, true, true, false), groups, level, least(case when ticket_cursor[1] = level then ticket_cursor[2] end, ticket.turn),
    date_part('epoch', clock_timestamp()), missing, free, names,
    case when is_gated then conveyor.gates(who.queue, names, clock_timestamp()) end);
  claimed := part.claimed;
  started := part.started;
  wait := least(wait, part.wait);
end $$;

-- Like take_turns, for any queue, but `filled` counts slots. A job on its last stall or its last retry has
-- a slot to itself, so that no other job's fault can fail it for good.
--
-- A pause waits for the claim, and its reply is one value. So it begins only as many batches at once as
-- `enough` jobs would fill, and more once they prove small. At three times that, it stops filling them.
create function conveyor.claim_batches(
  who conveyor.claimant, is_gated boolean, has_tickets boolean, slots integer, last_priority integer, last_id bigint,
  inout ticket_cursor float8[], out claimed text, out filled integer, out wait float8
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  enough constant integer := 10000;
  largest constant integer := (select max((value -> 0)::integer) from jsonb_each(who.batches));
  filler conveyor.claimant := who;
  jobs integer := 0;
  parts text[] := '{}';
  wanted integer;
  firsts record;
  kind record;
  rest record;
begin
  filler.batches := null;
  filler.skips_last_stalls := true;
  filler.is_filling := true;
  loop
    wanted := least(slots - coalesce(filled, 0),
                    greatest(enough / largest, least(3 * filled, (enough - jobs) * filled / greatest(jobs, 1))));
    if has_tickets then
      firsts := conveyor.take_turns(who, is_gated, wanted, last_priority, last_id, ticket_cursor);
      ticket_cursor := firsts.ticket_cursor;
    else
      firsts := conveyor.serve_ungrouped(who, is_gated, wanted, 2147483647, last_priority, last_id);
    end if;
    exit when firsts.started is null;
    filled := coalesce(filled, 0);
    jobs := jobs + firsts.started;
    parts := parts || firsts.claimed;
    wait := least(wait, firsts.wait);
    for kind in
      select name, level, calls * size - begun as missing, sum(calls) as calls,
             array_agg(its_group) filter (where its_group is not null) as groups, array_agg(first_id) as first_ids,
             min(last_place) as last_place
      from (select name, its_group, size, count(*)::integer, ceil(count(*)::float8 / size)::integer,
                   max(priority), case when who.is_lifo then 0 else min(id) end, max(array[priority, conveyor.place_for(who, id)])
            from json_array_elements(concat('[', firsts.claimed, ']')::json) job,
            lateral (select (job ->> 0)::integer, (job ->> 1)::bigint, job ->> 3, job ->> 15,
                            (job ->> 6)::integer >= greatest(1, (job ->> 7)::integer - 1)
                              or (job ->> 4)::integer >= greatest(2, (job ->> 5)::integer) offset 0
                    ) fields (priority, id, name, its_group, runs_alone),
            lateral (select coalesce(case when not runs_alone then size end, 1) from conveyor.batch_rule(who.batches, name)) rule (size)
            group by 1, 2, 3) begun (name, its_group, size, begun, calls, level, first_id, last_place)
      group by name, level, missing, its_group is null order by last_place
    loop
      filled := filled + kind.calls;
      if kind.groups is null then
        last_priority := kind.level;
        last_id := abs(kind.last_place[2]);
      end if;
      kind.missing := least(kind.missing, (3 * enough - jobs) / coalesce(cardinality(kind.groups), 1));
      continue when kind.missing <= 0;
      filler.handled := array[kind.name];
      if kind.groups is null then
        rest := conveyor.serve_ungrouped(filler, is_gated, kind.missing, 2147483647, last_priority, last_id);
      else
        rest := conveyor.fill_group_batches(filler, is_gated, kind.groups, kind.first_ids, kind.level, kind.missing, ticket_cursor);
      end if;
      jobs := jobs + coalesce(rest.started, 0);
      parts := parts || rest.claimed;
      wait := least(wait, rest.wait);
    end loop;
    exit when filled = slots or firsts.started < wanted;
    if jobs >= enough then
      wait := 0.001;
      exit;
    end if;
  end loop;
  claimed := array_to_string(parts, ',');
end $$;
revoke execute on function conveyor.claim_batches(conveyor.claimant,boolean,boolean,integer,integer,bigint,double precision[]) from public;
comment on function conveyor.claim_batches(conveyor.claimant,boolean,boolean,integer,integer,bigint,double precision[]) is 'conveyor-pg: private';

-- Gives a ticket to each lane that has none and that nothing holds back, among the groups that follow
-- `last_group`. Returns where to go on, which is '' after the last page.
create function conveyor.sweep_tickets(queue text, inout last_group text, out has_issued boolean) language plpgsql as $$
declare
  page constant integer := 200;
  groups constant text[] := array(
    with recursive walked (group_name) as (
      select last_group collate "C"
      union all
      select (select min(following) from unnest('{waiting,ordered}'::text[]) wanted, lateral (
                select j.group_name from conveyor.grouped_jobs j
                where (queue_name, stage) = (queue, wanted) and j.group_name > walked.group_name
                order by j.group_name, lane, rank, id limit 1) first (following))
      from walked where group_name is not null)
    select group_name from walked where group_name > last_group limit page);
begin
  last_group := coalesce(groups[page], '');
  insert into conveyor.tickets (queue_name, group_name, name, priority, ordered, first_id)
  select queue, wanted, lane.* from unnest(groups) wanted, conveyor.lanes_of(queue, wanted) lane
  where case
    when (select true from conveyor.tickets_of(queue, wanted, lane.priority, 0) t
          where (t.name, t.ordered) = (lane.name, lane.ordered) and (t.ordered or t.first_id <= lane.first_id) limit 1) then false
    when exists (select from conveyor.group_pauses_covering(queue, lane.name, wanted) offset 0) then false
    when (select true from conveyor.first_check(queue, wanted, '-infinity')) then false
    else (select case when concurrency is null then true
                      else concurrency > (select running from conveyor.count_running(queue, wanted)) end
          from conveyor.limit_of_group(queue, wanted)) end;
  has_issued := found;
end $$;

-- Removes the buckets that are full again and the ramps that are over, and starts the ramps that no job has.
-- `is_fruitful` says that most of the page was removed, so the next is worth reading at once.
create function conveyor.sweep_gates(queue text, inout last_group text, out is_fruitful boolean) language plpgsql as $$
declare
  page constant integer := 1000;
  groups constant text[] := array(
    (select group_name from conveyor.buckets where queue_name = queue and group_name > last_group and group_name <> '__all__'
     order by group_name limit page)
    union
    (select group_name from conveyor.ramps where queue_name = queue and group_name > last_group and group_name <> '__all__'
     order by group_name limit page)
    order by 1 limit page / 2);
  removed integer;
begin
  last_group := coalesce(groups[page / 2], '');
  with due as (
    select ramp.* from unnest(groups) wanted, lateral (
      select ctid, started_at from conveyor.ramps r
      where (queue_name, group_name) = (queue, wanted) and coalesce(
        started_at + duration < statement_timestamp(),
        not conveyor.is_held(queue, job_name) and not exists (select from conveyor.group_pauses_covering(queue, r.job_name, wanted) offset 0))
      for update skip locked) ramp
  ), begun as (
    update conveyor.ramps set started_at = statement_timestamp()
    where ctid = any (array(select ctid from due where started_at is null)))
  delete from conveyor.ramps where ctid = any (array(select ctid from due where started_at is not null));
  -- A group with no bucket has one token, which any bucket has again after two periods.
  delete from conveyor.buckets where ctid = any (array(
    select bucket.ctid from unnest(groups) wanted, conveyor.limit_of_group(queue, wanted), lateral (
      select ctid, counted_at from conveyor.buckets where (queue_name, group_name) = (queue, wanted) offset 0) bucket
    where case when counted_at < statement_timestamp() - make_interval(secs => greatest(2 * period, 30))
               then pg_try_advisory_xact_lock(conveyor.group_lock_key(queue, wanted)) end));
  get diagnostics removed = row_count;
  is_fruitful := removed > page / 4;
end $$;

create function conveyor.sweep_groups(queue text, inout ticket_group text, inout gate_group text, out has_acted boolean)
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set enable_memoize = off
set plan_cache_mode = force_generic_plan set jit = off set lock_timeout = '1s' as $$
declare
  is_fruitful boolean;
begin
  select * into ticket_group, has_acted from conveyor.sweep_tickets(queue, ticket_group);
  select * into gate_group, is_fruitful from conveyor.sweep_gates(queue, gate_group);
  perform conveyor.wake(queue) where has_acted;
  has_acted := has_acted or is_fruitful;
end $$;
revoke execute on function conveyor.sweep_groups(text,text,text) from public;
comment on function conveyor.sweep_groups(text,text,text) is 'conveyor-pg: private';

-- `claimed` is a JSON array, or null for "cannot tell now, ask again soon". `filled` is how many slots those
-- jobs fill. It may complete jobs too, if it is given any. Only then is `all_recorded` not null.
-- `may_leave_room` says that a limit or a group may have room which this worker has not used.
create function conveyor.claim_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint, skips_last_stalls boolean,
  inout ticket_cursor float8[] default null, reach bigint default null,
  completed_ids bigint[] default null, completed_claims bigint[] default null, results jsonb default null,
  out claimed text, out throttled_for float8, out may_leave_room boolean, out has_pauses boolean, out has_tickets boolean,
  out filled integer, out all_recorded boolean
) language plpgsql as $$
declare
  who conveyor.claimant;
  most_held integer;
  worker_is_paused boolean;
  is_gated boolean;
  taken tid[];
  started timestamptz;
  written text[];
begin
  -- An open TRUNCATE owns the table and will want the barrier, so the table comes first.
  begin
    lock table conveyor.paused_job_names in access share mode nowait;
  exception when lock_not_available then
    return;
  end;
  if not pg_try_advisory_xact_lock_shared(conveyor.barrier_lock_key()) then
    return;
  end if;

  -- This statement's snapshot is newer than the barrier, so it sees every committed pause. It looks
  -- for a ticket at the end of the line, where no dead ones lie in the way.
  select worker, queue_name, job_names, '{}', revision, skips_last_stalls, false, job_options, batches, is_lifo,
         exists (select from conveyor.paused_job_names where queue_name in (queue, '__all__')),
         exists (select from conveyor.worker_pauses where worker_id = worker),
         exists (select from conveyor.limits where queue_name = queue)
           or exists (select from conveyor.ramps where (queue_name, group_name) = (queue, '__all__')),
         revision > 1 and (select priority from conveyor.tickets where queue_name = queue
                           order by priority desc, turn desc limit 1) is not null
  into who.worker, who.queue, who.handled, who.held, who.revision, who.skips_last_stalls, who.has_more_held,
       who.job_options, who.batches, who.is_lifo, has_pauses, worker_is_paused, is_gated, has_tickets
  from conveyor.worker_leases where id = worker and seen_at + lease > statement_timestamp();
  if not found then  -- A job that was claimed with no lease would be rescued while it ran.
    return;
  elsif who.queue <> queue then  -- The lease describes only the worker's first queue.
    select queue_name, job_names, job_options, batches into strict who.queue, who.handled, who.job_options, who.batches
    from conveyor.other_queues where (queue_name, worker_id) = (queue, worker);
  end if;
  if has_pauses then
    most_held := 50 + 10 * slots;  -- Past this, looking up each job's name is cheaper.
    select held, is_gated or held <> '{}' and exists (select from conveyor.canaries where queue_name = queue)
    into who.held, is_gated
    from (select array(select * from conveyor.held_names(queue) limit most_held) held offset 0) found_now;
    who.has_more_held := cardinality(who.held) = most_held;
    if who.has_more_held and conveyor.is_held(queue, '__all__') then
      who.held := '{__all__}';
    end if;
  end if;

  if not (worker_is_paused or is_gated or has_tickets or who.batches is not null or '__all__' = any (who.held)) then
    taken := conveyor.lock_next_jobs(who, '{}', slots, last_priority, last_id, reach);
    filled := cardinality(taken);
    may_leave_room := false;
    if filled = 0 then
      claimed := '[]';
    else
      written := conveyor.write_jobs(worker, taken, clock_timestamp(), who.job_options, completed_ids, completed_claims, results);
      claimed := '[' || conveyor.started_jobs(written) || ']';
      all_recorded := cardinality(written) = filled + cardinality(completed_ids);
    end if;
    return;
  end if;

  if completed_ids is not null then  -- Limits count the jobs that are active.
    all_recorded := conveyor.complete_jobs(worker, completed_ids, completed_claims, results);
  end if;
  if is_gated and not has_tickets and who.revision > 1 then  -- A paused group's canary may be waiting for room.
    has_tickets := exists (select from conveyor.canaries where queue_name = queue and group_name is not null);
  end if;
  if worker_is_paused then
    taken := '{}';
  elsif has_tickets or who.batches is not null then
    if who.batches is null then
      select * into ticket_cursor, claimed, filled, throttled_for
      from conveyor.take_turns(who, is_gated, slots, last_priority, last_id, ticket_cursor);
    else
      select * into ticket_cursor, claimed, filled, throttled_for
      from conveyor.claim_batches(who, is_gated, has_tickets, slots, last_priority, last_id, ticket_cursor);
    end if;
    claimed := case when filled is not null then concat('[', claimed, ']') end;
    may_leave_room := (is_gated or has_tickets) and (who.handled is not null or who.batches is not null or filled = slots);
    return;
  elsif is_gated then
    select * into taken, started, throttled_for
    from conveyor.admit_jobs(who, slots, last_priority, last_id, 2147483647);
  else
    taken := '{}';
  end if;
  filled := cardinality(taken);
  may_leave_room := (is_gated or has_tickets) and (worker_is_paused or who.handled is not null or filled = slots);
  claimed := case when taken = '{}' then '[]' when taken is not null then '[' || conveyor.start_jobs(who, taken, started) || ']' end;
end $$;

-- Makes waiting whatever has become ready. Says when to look again, and whether the worker has a
-- chore to do in a call of its own.
create function conveyor.find_due_work(worker text, queue text, out next_due float8, out chores_due boolean)
language plpgsql as $$
declare
  next_tick timestamptz;
  has_flow_checks boolean;
  has_breakers boolean;
  next_look timestamptz;
  next_expiry timestamptz;
begin
  select (select next_run_at from conveyor.schedules where queue_name = queue and next_run_at is not null
          order by next_run_at limit 1) <= statement_timestamp(),
         (select next_run_at from conveyor.schedules where queue_name = queue and next_run_at > statement_timestamp()
          order by next_run_at limit 1),
         (select min(parent_id) from conveyor.flow_checks) is not null,
         exists (select from conveyor.breakers where queue_name = queue),
         (select expires_at from conveyor.expiries where queue_name = queue order by expires_at, job_id limit 1)
  into chores_due, next_tick, has_flow_checks, has_breakers, next_expiry;
  if next_expiry is not null then  -- Jobs that expire close together are cancelled together.
    next_tick := least(next_tick, greatest(next_expiry, statement_timestamp() + '250 ms'));
  end if;
  if next_expiry <= statement_timestamp() then
    perform set_config('conveyor_pg.has_expired_backlog', 'on', true) from conveyor.count_due_expiries(queue, 5000) where due = 5000;
  end if;
  if has_breakers then
    next_look := conveyor.next_breaker_look(queue);
    chores_due := chores_due or next_look <= statement_timestamp();
    next_tick := least(next_tick, case when next_look > statement_timestamp() then next_look end);
  end if;
  next_due := least(case when has_flow_checks then conveyor.advance_flows() end,
                    conveyor.promote_due_jobs(queue), date_part('epoch', next_tick - clock_timestamp()), 86400);
  if next_expiry <= statement_timestamp() or (select min(job_id) from conveyor.failed_parents where queue_name = queue) is not null then
    chores_due := chores_due or (select revision > 1 from conveyor.worker_leases where id = worker);  -- 0.1 has neither chore
  end if;
end $$;

-- The seconds until a group of this queue next needs a look.
create function conveyor.next_group_check(queue text) returns float8 language plpgsql as $$
begin
  return (select greatest(0, date_part('epoch', due_at - clock_timestamp())) from conveyor.group_checks
          where queue_name = queue order by due_at limit 1);
end $$;

-- Returns the reply, a JSON array whose elements are the fields of the class Fetched in _ops/claim.
-- `runs_groups` is true once one of the worker's claims has found tickets, and null for release 0.1.
create function conveyor.settle_and_claim(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb,
  skips_last_stalls boolean default false, runs_groups boolean default null, ticket_cursor float8[] default null,
  reach bigint default null
) returns text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set enable_memoize = off set plan_cache_mode = force_generic_plan set lock_timeout = '2s' set extra_float_digits = 1 as $$
declare
  all_recorded boolean;
  unrecorded json;
  next_due float8;
  chores_due boolean;
  check_due float8;
  has_issued boolean;
  must_not_claim boolean;
  is_tripping boolean;
  has_claimed boolean;
  claim record;
begin
  perform set_config('conveyor_pg.unwatched', 'on', true) where not exists (
    select from conveyor.watchers where queue_name = queue and expires_at > statement_timestamp());
  -- Nothing has to come between a busy worker's completions and its claim, so one statement can write both.
  -- Watchers would hear of them out of order.
  if found and returned is null and last_id is not null and slots > 0 and runs_groups is not true then
    claim := conveyor.claim_jobs(worker, queue, slots, last_priority, last_id, skips_last_stalls, ticket_cursor, reach,
                                 completed_ids, completed_claims, results);
    all_recorded := claim.all_recorded;
    has_claimed := true;
  end if;
  if all_recorded is not true then
    if all_recorded is null and completed_ids is not null then
      all_recorded := conveyor.complete_jobs(worker, completed_ids, completed_claims, results);
    end if;
    if returned is not null then
      all_recorded := conveyor.return_jobs(worker, returned) and all_recorded is not false;
      select conveyor.count_failures(queue, worker, returned) into is_tripping
      where exists (select from conveyor.breakers where queue_name = queue);
    end if;
    if not all_recorded then
      unrecorded := conveyor.unrecorded_outcomes(worker, completed_ids, completed_claims, returned);
    end if;
  end if;
  if has_claimed is null then
    -- A worker sends no cursor when something is due, and at least every 100 ms.
    if last_id is null or returned is not null then
      set constraints conveyor.changed immediate;  -- The claim must see what follows from each change.
      select * into next_due, chores_due from conveyor.find_due_work(worker, queue);
      must_not_claim := current_setting('conveyor_pg.has_resumed', true) = 'on';
      check_due := conveyor.next_group_check(queue);
      has_issued := case when check_due = 0 then conveyor.run_group_checks(queue) end;
    end if;
    if runs_groups and completed_ids is not null then
      has_issued := conveyor.release_groups(queue, completed_ids, must_not_claim) or has_issued;
    end if;
    if slots > 0 and must_not_claim is not true then
      claim := conveyor.claim_jobs(worker, queue, slots, last_priority, last_id, skips_last_stalls, ticket_cursor, reach);
    else
      select null::float8[] ticket_cursor, case when slots = 0 then '[]' end claimed, null::float8 throttled_for,
             true may_leave_room, true has_pauses, false has_tickets into claim;
    end if;
  end if;
  -- The usual call of a busy worker has nothing more to do or to say.
  if unrecorded is null and next_due is null and not (runs_groups or claim.has_pauses or claim.has_tickets or claim.may_leave_room) then
    return '[' || claim.claimed || ',[],null,false,' || coalesce(claim.throttled_for::text, 'null') || ']';
  end if;
  -- A breaker's canary runs under its pause, so a queue with no pause is spared this look.
  if (claim.has_pauses is not false or runs_groups) and completed_ids is not null then
    perform conveyor.check_breaker(queue, job_name, group_name) from conveyor.breakers
    where canary_id = any (completed_ids) and exists (select from conveyor.breakers where queue_name = queue);
    chores_due := chores_due or found;
  end if;
  -- Jobs that have ended make room under a limit, or in a group. A worker that may not use it all tells the sleepers.
  if has_issued and (claim.may_leave_room is not false or runs_groups is null) then
    perform conveyor.wake(queue);
  elsif claim.may_leave_room and (completed_ids is not null or returned is not null) then
    perform conveyor.wake(queue) from conveyor.limits where queue_name = queue and concurrency is not null limit 1;
  end if;
  if check_due = 0 or has_issued is not null or claim.has_tickets then
    check_due := conveyor.next_group_check(queue);
  end if;
  return concat('[', coalesce(claim.claimed, 'null'), ',', coalesce(unrecorded, '[]'), ',',
                coalesce(next_due::text, 'null'), ',', coalesce(chores_due, false)::text, ',',
                coalesce(claim.throttled_for::text, 'null'),
                case when runs_groups is not null and (claim.has_tickets or check_due is not null or is_tripping
                                                       or conveyor.has_expired_backlog()) then concat(
                  ',', coalesce(to_json(claim.ticket_cursor), 'null'), ',', coalesce(check_due::text, 'null'),
                  ',', (is_tripping is true)::text, ',', conveyor.has_expired_backlog()::text) end, ']');
end $$;

-- This is a procedure so that it commits before it replies, and a worker that freezes with the reply
-- unread holds no lock. It can also leave a stricter default isolation, whose one snapshot would be older
-- than the barrier.
create procedure conveyor.fetch_next_jobs(
  worker text, queue text, slots integer, last_priority integer, last_id bigint,
  completed_ids bigint[], completed_claims bigint[], results jsonb, returned jsonb,
  inout reply text default null, skips_last_stalls boolean default false,
  runs_groups boolean default null, ticket_cursor float8[] default null, reach bigint default null
) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  reply := conveyor.settle_and_claim(worker, queue, slots, last_priority, last_id, completed_ids, completed_claims,
                                     results, returned, skips_last_stalls, runs_groups, ticket_cursor, reach);
  commit;
end $$;

-- `asks` is an array of objects, in the order that the queues are to be offered the free slots:
--
--   queue, last_priority, last_id, runs_groups, ticket_cursor   as for a fetch from one queue
--   has_outcomes   some of the outcomes are of this queue's jobs
--   looks          look for its due work
--   share          the most slots that it may fill
--
-- The reply is the unrecorded outcomes, and a list with [its place in `asks`, slots offered, slots filled,
-- the reply of a fetch] for each queue that was offered slots or has something else to say.
create function conveyor.settle_and_claim_several(
  worker text, asks jsonb, slots integer, completed_ids bigint[], completed_claims bigint[], results jsonb,
  returned jsonb, skips_last_stalls boolean
) returns text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set enable_memoize = off set plan_cache_mode = force_generic_plan set lock_timeout = '2s' set extra_float_digits = 1 as $$
declare
  last_place constant integer := jsonb_array_length(asks) - 1;
  queues text[];
  settled text[];
  ask jsonb;
  queue text;
  is_watched boolean;
  is_guarded boolean;
  completes_first boolean := returned is not null;  -- Otherwise the first claim may, in its own statement.
  all_recorded boolean;
  unrecorded json;
  due record;
  must_not_claim boolean;
  offered integer;
  claim record;
  answers text;
  ignored text;  -- An assignment is cheaper than PERFORM.
  -- These have an element for each place in `asks`.
  next_due float8[];
  chores_due boolean[];
  check_due float8[];
  has_issued boolean[];
  is_tripping boolean[];
  has_expired_backlog boolean[];
begin
  for place in 0 .. last_place loop
    queues[place] := asks -> place ->> 'queue';
    if asks -> place ? 'has_outcomes' then
      settled := settled || queues[place];
    end if;
    completes_first := completes_first or asks -> place ?| '{looks,runs_groups}';
  end loop;
  select exists (select from conveyor.watchers where queue_name = any (queues) and expires_at > statement_timestamp()),
         exists (select from conveyor.breakers where queue_name = any (settled))
           or exists (select from conveyor.limits where queue_name = any (settled))
  into is_watched, is_guarded;
  if not is_watched then
    ignored := set_config('conveyor_pg.unwatched', 'on', true);
  end if;

  completes_first := completes_first or is_watched or is_guarded;
  if completes_first and completed_ids is not null then
    all_recorded := conveyor.complete_jobs(worker, completed_ids, completed_claims, results);
  end if;
  if returned is not null then
    all_recorded := conveyor.return_jobs(worker, returned) and all_recorded is not false;
  end if;
  if not all_recorded then
    unrecorded := conveyor.unrecorded_outcomes(worker, completed_ids, completed_claims, returned);
  end if;

  for place in 0 .. last_place loop
    queue := queues[place];
    if returned is not null and is_guarded and queue = any (settled) then
      is_tripping[place] := (
        select conveyor.count_failures(queue, worker, coalesce((
          select jsonb_agg(outcome) from jsonb_array_elements(returned) outcome
          where (select queue_name from conveyor.jobs where id = (outcome -> 'id')::bigint) = queue), '[]'))
        where exists (select from conveyor.breakers where queue_name = queue));
    end if;
    if asks -> place ? 'looks' or returned is not null and queue = any (settled) then
      set constraints conveyor.changed immediate;  -- The claim must see what follows from each change.
      due := conveyor.find_due_work(worker, queue);
      next_due[place] := due.next_due;
      chores_due[place] := due.chores_due;
      check_due[place] := conveyor.next_group_check(queue);
      has_expired_backlog[place] := conveyor.has_expired_backlog();
      ignored := set_config('conveyor_pg.has_expired_backlog', '', true);  -- It is about this queue alone.
    end if;
  end loop;
  must_not_claim := current_setting('conveyor_pg.has_resumed', true) = 'on';

  for place in 0 .. last_place loop
    ask := asks -> place;
    queue := queues[place];
    if check_due[place] = 0 then
      has_issued[place] := conveyor.run_group_checks(queue);
    end if;
    if ask ? 'runs_groups' and ask ? 'has_outcomes' and completed_ids is not null then
      has_issued[place] := conveyor.release_groups(queue, array(
        select id from conveyor.jobs where id = any (completed_ids) and (queue_name = queue) is true), must_not_claim)
        or has_issued[place];
    end if;
  end loop;

  for place in 0 .. last_place loop
    ask := asks -> place;
    queue := queues[place];
    offered := least(slots, (ask -> 'share')::integer);
    continue when offered = 0 and next_due[place] is null and not ask ? 'has_outcomes';
    if offered > 0 and must_not_claim is not true then
      ignored := set_config('conveyor_pg.has_expired_backlog', case when has_expired_backlog[place] then 'on' else '' end, true);
      claim := conveyor.claim_jobs(
        worker, queue, offered, (ask -> 'last_priority')::integer, (ask -> 'last_id')::bigint, skips_last_stalls,
        (ask ->> 'ticket_cursor')::float8[], null, case when all_recorded is null then completed_ids end, completed_claims, results);
      all_recorded := coalesce(all_recorded, claim.all_recorded);
      slots := slots - coalesce(claim.filled, 0);
      -- If this claim could not read the pauses, a later queue must not profit by a moment's luck.
      must_not_claim := claim.has_pauses is null;
    elsif offered = 0 and not is_guarded and next_due[place] is null and has_issued[place] is null then
      continue;  -- Its jobs have ended, and nothing follows from that.
    else
      -- The columns are those of claim_jobs, as one variable's fields must not change their types.
      select null::float8[] ticket_cursor, case when offered = 0 then '[]' end claimed, null::float8 throttled_for,
             true may_leave_room, true has_pauses, false has_tickets, 0 filled, null::boolean all_recorded into claim;
    end if;

    if is_guarded and ask ? 'has_outcomes' then
      perform conveyor.check_breaker(queue, job_name, group_name) from conveyor.breakers
      where canary_id = any (completed_ids) and (queue_name = queue) is true;
      chores_due[place] := chores_due[place] or found;
      -- Jobs that have ended make room under a limit. A worker that may not use it all tells the sleepers.
      perform conveyor.wake(queue) from conveyor.limits
      where claim.may_leave_room and queue_name = queue and concurrency is not null limit 1;
    end if;
    if has_issued[place] and claim.may_leave_room is not false then
      perform conveyor.wake(queue);
    end if;
    if check_due[place] = 0 or has_issued[place] is not null or claim.has_tickets then
      check_due[place] := conveyor.next_group_check(queue);
    end if;
    answers := concat(
      answers || ',', '[', place, ',', offered, ',', coalesce(claim.filled, 0), ',[', coalesce(claim.claimed, 'null'), ',[],',
      coalesce(next_due[place]::text, 'null'), ',', coalesce(chores_due[place], false)::text, ',',
      coalesce(claim.throttled_for::text, 'null'), ',', coalesce(to_json(claim.ticket_cursor), 'null'), ',',
      coalesce(check_due[place]::text, 'null'), ',', coalesce(is_tripping[place], false)::text, ',',
      coalesce(has_expired_backlog[place], false)::text, ']]');
  end loop;
  if not completes_first and completed_ids is not null
     and not coalesce(all_recorded, conveyor.complete_jobs(worker, completed_ids, completed_claims, results)) then
    unrecorded := conveyor.unrecorded_outcomes(worker, completed_ids, completed_claims, returned);
  end if;
  return concat('[', coalesce(unrecorded, '[]'), ',[', answers, ']]');
end $$;

-- A procedure, for the same reasons as fetch_next_jobs.
create procedure conveyor.fetch_from_queues(
  worker text, asks jsonb, slots integer, completed_ids bigint[], completed_claims bigint[], results jsonb,
  returned jsonb, skips_last_stalls boolean, inout reply text default null
) language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  reply := conveyor.settle_and_claim_several(worker, asks, slots, completed_ids, completed_claims, results, returned,
                                             skips_last_stalls);
  commit;
end $$;

-- Every queue that has a job or has lately had a worker.
create or replace function conveyor.known_queues() returns setof text
language sql stable rows 10 set enable_seqscan = off set enable_sort = off set jit = off as $$
  with recursive waiting (queue) as (
    select ''::text collate "C"
    union all
    select (select queue_name::text from conveyor.jobs j where state = 'waiting' and j.queue_name > queue
            order by j.queue_name limit 1)
    from waiting where queue is not null
  ), others (state, queue) as (
    select ''::text collate "C", ''::text collate "C"
    union all
    select following.* from others, lateral (
      -- No name is this high, so the probe lands past the whole queue.
      select j.state::text, j.queue_name::text from conveyor.jobs j
      where j.state <> 'waiting'
        and (j.state, j.queue_name, j.name) > (others.state, others.queue, repeat(E'\xf4\x8f\xbf\xbf', 64))
      order by j.state, j.queue_name, j.name limit 1) following
  ), served (queue) as (
    select ''::text collate "C"
    union all
    select least((select min(queue_name) from conveyor.worker_leases where queue_name > queue),
                 (select min(queue_name) from conveyor.other_queues where queue_name > queue))
    from served where queue is not null)
  select queue from waiting where queue <> ''
  union select queue from others where queue <> ''
  union select queue from served where queue <> ''
$$;

-- The queues that a target means: its own, or with '__all__' every one that is known.
create function conveyor.queues_of(queue text) returns text[] language sql stable
  return case queue when '__all__' then array(select conveyor.known_queues()) else array[queue] end;

create or replace function conveyor.known_names(queue text) returns setof text
language sql stable set enable_sort = off set jit = off as $$
  select name from conveyor.waiting_heads(queue)
  union select conveyor.names_in_state(queue, state)
        from unnest('{delayed,waiting-children,active,completed,failed,cancelled}'::text[]) state
  union select unnest(job_names) from conveyor.served_queues where queue_name = queue
$$;

create or replace function conveyor.warn_if_unknown(what text, queue text, job_name text) returns void
language plpgsql set jit = off as $$
declare
  known text[];
  unknown text;
  subject text;
begin
  if conveyor.has_job_named(queue, job_name) then
    return;
  elsif queue <> '__all__' then
    known := array(select conveyor.known_queues());
    if queue <> all (known) then
      unknown := queue;
      subject := 'queue ' || to_json(queue)::text;
    end if;
  end if;
  if unknown is null and job_name <> '__all__' then
    known := array(select conveyor.known_names(q) from unnest(conveyor.queues_of(queue)) q);
    if job_name <> all (known) then
      unknown := job_name;
      subject := conveyor.describe_target(queue, job_name);
    end if;
  end if;
  if unknown is not null then
    raise warning 'the % stands, but no job or worker is known for %.%', what, subject, coalesce(
      ' Did you mean ' || to_json(conveyor.closest_name(unknown, known || '__all__'::text))::text || '?', '');
  end if;
end $$;

-- The groups that sort next to a name in each stage of jobs_by_group: `most` on each side, the name
-- itself included if it is a group's. Each is one probe.
create function conveyor.groups_near(queue text, given text, most integer) returns setof text
language plpgsql stable as $$
begin
  return query
    with recursive near (of_stage, above, below, steps) as (
      select s, (select group_name from conveyor.grouped_jobs where (queue_name, stage) = (queue, s) and group_name >= given
                 order by group_name limit 1), given collate "C", 1
      from unnest('{waiting,ordered,active,delayed,waiting-children,completed,failed,cancelled}'::text[]) s
      union all
      select of_stage,
             (select group_name from conveyor.grouped_jobs where (queue_name, stage) = (queue, of_stage) and group_name > above
              order by group_name limit 1),
             (select group_name from conveyor.grouped_jobs where (queue_name, stage) = (queue, of_stage) and group_name < below
              order by group_name desc limit 1), steps + 1
      from near where steps < most and coalesce(above, below) is not null)
    select above from near where above is not null union select below from near where below <> given;
end $$;

-- There may be a million groups, so it suggests only those that sort near the name, or near its lower
-- case. A transaction gets at most 20 warnings, as it may be loading a long list.
create function conveyor.warn_if_unknown_group(what text, queue text, job_name text, given text) returns void
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
  queues text[];
begin
  if nullif(current_setting('conveyor_pg.unknown_groups', true), '')::integer >= 20 then
    return;
  end if;
  queues := conveyor.queues_of(queue);
  if given in (select conveyor.groups_near(q, given, 1) from unnest(queues) q) then
    if job_name = '__all__' or conveyor.has_job_named(queue, job_name) then
      return;
    end if;
  elsif queue = '__all__' or queue in (select conveyor.known_queues()) then
    raise warning 'the % stands, but no job is known for group % in %.%', what, to_json(given),
      case queue when '__all__' then 'any queue' else 'queue ' || to_json(queue)::text end,
      coalesce(' Did you mean ' || to_json(conveyor.closest_name(given, array(
        select distinct conveyor.groups_near(q, spelling, 25)
        from unnest(queues) q, (select given union select lower(given)) s (spelling))))::text || '?', '');
  end if;
  perform conveyor.warn_if_unknown(what, queue, job_name), conveyor.count_in_transaction('unknown_groups');
end $$;

-- What reports may read of a job, with its place in the table. `started_at` is null unless the job has
-- started since it last fell due.
create view conveyor.job_times as
  select ctid as location, queue_name, name, state, group_name, ordered, run_at, expires_at,
         greatest(created_at, run_at) as due_at,
         case when started_at between run_at and coalesce(finished_at, statement_timestamp()) then started_at end as started_at,
         finished_at
  from conveyor.jobs;

-- Cuts the places from 1 to `total` into at most `most` equal parts, and picks one place in each at random.
create function conveyor.pick_places(total integer, most integer) returns table (place integer, weight bigint)
language sql rows 10 as $$
  select (low + 1 + floor(random() * (high - low)))::integer, high - low
  from (select total::bigint * (n - 1) / least(total, most), total::bigint * n / least(total, most)
        from generate_series(1, least(total, most)) n) parts (low, high)
$$;

-- The jobs on at most 1,500 evenly spaced pages of the table. Each stands for `weight` jobs.
create function conveyor.sample_pages() returns table (page bigint, weight bigint, job conveyor.job_times)
language sql stable as $$
  select n, stride, j
  from (select pg_relation_size(format('%I.jobs', 'conveyor')) / current_setting('block_size')::bigint offset 0) size (pages),
       lateral (select pages / 1500 + 1) spacing (stride), generate_series(0, pages / stride) n,
       lateral (select j from conveyor.job_times j
                where location >= format('(%s,0)', n * stride + stride / 2)::tid
                  and location < format('(%s,0)', n * stride + stride / 2 + 1)::tid offset 0) found
  where stride > 1
$$;

-- Fewer jobs than this are quick to count, so they are never estimated.
create function conveyor.least_crowd() returns bigint language sql immutable return 30000;

-- Whether a sample has seen enough of some jobs to estimate their number.
create function conveyor.is_evidence(jobs bigint, pages bigint) returns boolean language sql immutable
  return jobs >= 50 and pages >= 10;

-- The lengths that are stored, how far back each is kept, and whether names have it as well as totals.
create function conveyor.resolutions() returns table (length interval, kept_from timestamptz, has_names boolean)
language sql stable as $$
  select length, date_bin(length, statement_timestamp() - kept, 'epoch'), has_names
  from (values (interval '15 s', interval '1 h', false), ('1 min', '48 h', true), ('1 h', '720 h', true)) r (length, kept, has_names)
$$;

-- A histogram is an object that gives the number of jobs in each bin. Bin 0 is a millisecond or less, and each
-- bin is a tenth longer than the one before, so any time is within 5% of its bin's.
create function conveyor.bin_of(length interval) returns integer language sql immutable
  return round(ln(greatest(1000 * date_part('epoch', length), 1)) / ln(1.1::float8));

create function conveyor.add_histograms(histograms jsonb[]) returns jsonb language plpgsql immutable as $$
begin
  histograms := array_remove(histograms, null);
  if cardinality(histograms) < 2 then
    return histograms[1];
  end if;
  return (select jsonb_object_agg(bin, jobs) from (
    select key collate "C", sum(value::bigint) from unnest(histograms) h, jsonb_each_text(h) group by 1) bins (bin, jobs));
end $$;

-- The time that this share of a histogram's jobs did not exceed.
create function conveyor.percentile(histogram jsonb, share numeric) returns interval language sql immutable strict as $$
  select interval '1 ms' * 1.1::float8 ^ min(bin)
  from (select key::integer, sum(value::bigint) over (order by key::integer), sum(value::bigint) over ()
        from jsonb_each_text(histogram)) bins (bin, so_far, total)
  where so_far >= share * total
$$;

-- Sums a sample into steps of time, as rows of job_statistics. A job's wait may lie in earlier steps than its end.
create function conveyor.tally(jobs conveyor.sampled_job[], step interval) returns table (
  name text, start timestamptz, completed bigint, failed bigint, cancelled bigint, sampled bigint, waiting_change bigint,
  run_times jsonb, waits jsonb
) language sql stable as $$
  with placed as materialized (
    select name, state, weight, date_bin(step, due_at, 'epoch') as came,
           date_bin(step, coalesce(started_at, finished_at), 'epoch') as went, date_bin(step, finished_at, 'epoch') as ended,
           case when state <> 'cancelled' then finished_at - started_at end as run_time, started_at - due_at as wait
    from unnest(jobs)
  ), entries (name, start, kind, bin, jobs, sampled) as (
    select name, ended, state, null::integer, sum(weight), count(*) from placed where ended is not null group by 1, 2, 3
    union all
    select name, ended, 'run', conveyor.bin_of(run_time), sum(weight), 0 from placed where run_time is not null group by 1, 2, 4
    union all
    select name, ended, 'wait', conveyor.bin_of(wait), sum(weight), 0 from placed where run_time is not null group by 1, 2, 4
    union all
    select name, came, 'change', null, sum(weight), 0 from placed where came < went is not false group by 1, 2
    union all
    select name, went, 'change', null, -sum(weight), 0 from placed where came < went group by 1, 2)
  select name, start, coalesce(sum(jobs) filter (where kind = 'completed'), 0)::bigint,
         coalesce(sum(jobs) filter (where kind = 'failed'), 0)::bigint,
         coalesce(sum(jobs) filter (where kind = 'cancelled'), 0)::bigint, sum(sampled)::bigint,
         coalesce(sum(jobs) filter (where kind = 'change'), 0)::bigint,
         jsonb_object_agg(bin, jobs) filter (where kind = 'run'), jsonb_object_agg(bin, jobs) filter (where kind = 'wait')
  from entries group by name, start
$$;

-- The jobs that ended in one state in a period, in no order. The name may be '__all__'.
create function conveyor.finished_between(queue text, wanted text, ending text, since timestamptz, until timestamptz)
returns table (name text, finished_at timestamptz, location tid) language sql stable as $$
  select known.name, found.*
  from (select conveyor.names_in_state(queue, ending) where wanted = '__all__'
        union all select wanted where wanted <> '__all__') known (name),
       lateral (select finished_at, location from conveyor.job_times j
                where state = ending and state <> 'waiting' and queue_name = queue and j.name = known.name
                  and finished_at >= since and finished_at < until offset 0) found
$$;

-- At most 100 of those jobs for each name and step, and any that were set aside. Their weights add up to the exact count.
create function conveyor.sample_finished(
  queue text, wanted text, ending text, since timestamptz, until timestamptz, step interval
) returns setof conveyor.sampled_job language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set plan_cache_mode = force_generic_plan set work_mem = '64MB' as $$
begin
  return query
    select j.*, picked.weight
    from (select array_agg(location) from conveyor.finished_between(queue, wanted, ending, since, until)
          group by name collate "C", date_bin(step, finished_at, 'epoch')) steps (locations),
         conveyor.pick_places(cardinality(locations), 100) picked,
         lateral (select name::text, state::text, due_at::timestamptz, started_at, finished_at from conveyor.job_times
                  where location = locations[place] offset 0) j
    union all
    select name::text, state::text, due_at, started_at, finished_at, weight from conveyor.uncounted_jobs
    where queue_name = queue and finished_at >= since and finished_at < until and state = ending and wanted in (name, '__all__');
end $$;

-- Only the chore calls this. Every queue writes the totals of all, so rows are locked in order.
create function conveyor.record_statistics(queue text, jobs conveyor.sampled_job[]) returns void language plpgsql strict
set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  with tallied as materialized (select * from conveyor.tally(jobs, '15 s')),
  summed as (
    select coalesce(t.name, '__all__') as name, length, date_bin(length, t.start, 'epoch') as start,
           sum(completed) as completed, sum(failed) as failed, sum(cancelled) as cancelled, sum(sampled) as sampled,
           sum(waiting_change) as waiting_change, conveyor.add_histograms(array_agg(run_times)) as run_times,
           conveyor.add_histograms(array_agg(waits)) as waits
    from tallied t, conveyor.resolutions() where t.start >= kept_from
    group by length, has_names, 3, rollup (t.name)
    having (has_names or t.name is null) and (sum(sampled) > 0 or sum(waiting_change) <> 0))
  insert into conveyor.job_statistics as s
  select owner, summed.* from summed, unnest(array[queue, '__all__']) owner where owner = queue or name = '__all__'
  order by owner = '__all__', name, length, start
  on conflict (queue_name, name, length, start) do update
  set completed = s.completed + excluded.completed, failed = s.failed + excluded.failed,
      cancelled = s.cancelled + excluded.cancelled, sampled = s.sampled + excluded.sampled,
      waiting_change = s.waiting_change + excluded.waiting_change,
      run_times = conveyor.add_histograms(array[s.run_times, excluded.run_times]),
      waits = conveyor.add_histograms(array[s.waits, excluded.waits]);
end $$;

create function conveyor.counted_until(queue text) returns timestamptz language plpgsql stable
set enable_seqscan = off set jit = off as $$
begin
  return coalesce((select counted_until from conveyor.statistics_marks where queue_name = queue), '-infinity');
end $$;

-- The caller has locked these jobs, and is about to delete or restart them. This keeps up to `most` of each name's
-- endings in each 15 seconds that is not yet counted, and returns how many. A mark always lies between two such steps.
create function conveyor.set_endings_aside(locations tid[], most integer) returns integer language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  kept integer;
begin
  insert into conveyor.uncounted_jobs
  select j.queue_name, j.name, j.state, j.due_at, j.started_at, j.finished_at, weight
  from (select array_agg(location) from conveyor.job_times
        where location = any (locations) and (state in ('completed', 'failed', 'cancelled') and isfinite(finished_at)) is true
        group by queue_name, name, state, date_bin('15 s', finished_at, 'epoch')
        having min(finished_at) >= greatest(conveyor.counted_until(queue_name),
                                            (select min(kept_from) from conveyor.resolutions()))) steps (in_step),
       conveyor.pick_places(cardinality(in_step), most),
       lateral (select * from conveyor.job_times where location = in_step[place] offset 0) j;
  get diagnostics kept = row_count;
  return kept;
end $$;

-- The chore. It stays `margin` behind the clock, since a job's end commits a little after its `finished_at`.
-- Returns whether there is more to do at once.
create function conveyor.count_finished_jobs(queue text, margin interval) returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
declare
  endings constant text[] := '{completed,failed,cancelled}';
  horizon constant timestamptz := date_bin('15 s', statement_timestamp() - margin, 'epoch');
  until timestamptz := horizon;
  since timestamptz;
  forgotten integer;
begin
  if exists (select from conveyor.statistics_marks
             where queue_name = queue and (counted_until >= horizon or due_at > statement_timestamp())) then
    return false;
  end if;
  if not pg_try_advisory_xact_lock(conveyor.statistics_lock_key(queue)) then
    return false;
  end if;
  since := conveyor.counted_until(queue);
  if since >= horizon then
    return false;
  end if;
  since := greatest(since, (select min(kept_from) from conveyor.resolutions()));
  -- After an upgrade there may be millions to count, so a call takes a stretch of time that has few enough.
  while until - since > '2 min' and exists (
    select from unnest(endings) ending, conveyor.finished_between(queue, '__all__', ending, since, until)
    union all
    select from conveyor.uncounted_jobs where queue_name = queue and finished_at >= since and finished_at < until offset 50000)
  loop
    until := date_bin('15 s', since + make_interval(secs => date_part('epoch', until - since) / 8), 'epoch');
  end loop;
  perform conveyor.record_statistics(queue, nullif(array(
    select job from unnest(endings) ending, conveyor.sample_finished(queue, '__all__', ending, since, until, (
      select coalesce(min(length), '1 h') from conveyor.resolutions() where kept_from < until)) job), '{}'));
  -- Any that have been set aside since that was read were then still in jobs.
  delete from conveyor.uncounted_jobs where queue_name = queue and finished_at < until;

  delete from conveyor.job_statistics where ctid = any (array(
    select old.ctid from conveyor.resolutions() r, lateral (
      select ctid from conveyor.job_statistics where length = r.length and start < kept_from
      order by start limit 5000 for update skip locked) old));
  get diagnostics forgotten = row_count;

  -- Each name costs a probe and a few rows however few jobs it has, so the chore rests in proportion to them.
  insert into conveyor.statistics_marks values (queue, until, case when until < horizon or forgotten >= 5000 then '-infinity'
    else statement_timestamp() + (select least(count(*), 10000) * interval '30 ms'
                                  from unnest(endings) ending, conveyor.names_in_state(queue, ending)) end)
  on conflict (queue_name) do update set counted_until = excluded.counted_until, due_at = excluded.due_at;
  return until < horizon;
end $$;

-- The type of a job's last error. A failed job always has one, so that each belongs to some cause.
create function conveyor.error_type(j conveyor.jobs) returns text language sql immutable as $$
  select case when j.errors -> -1 ->> 'type' ~ '\S' then j.errors -> -1 ->> 'type'
              when j.state = 'failed' then 'Unknown' end
$$;

-- When a job finished or, if it has not, was added.
create function conveyor.job_time(j conveyor.jobs) returns timestamptz language sql immutable as $$
  select case when j.state in ('completed', 'failed', 'cancelled') then j.finished_at else j.created_at end
$$;

-- The one definition of a match. The cheap conditions come first.
create function conveyor.job_matches(j conveyor.jobs, filter jsonb) returns boolean language sql stable as $$
  select (not filter ? 'states' or filter -> 'states' ? j.state)
     and (not filter ? 'queue_name' or j.queue_name = filter ->> 'queue_name')
     and (not filter ? 'job_name' or j.name = filter ->> 'job_name')
     and (not filter ? 'group' or (j.group_name = filter ->> 'group') is true)
     and (not filter ? 'parent_id' or (j.parent_id = (filter -> 'parent_id')::bigint) is true)
     and (not filter ? 'since' or conveyor.job_time(j) >= to_timestamp((filter -> 'since')::float8))
     and (not filter ? 'until' or conveyor.job_time(j) <= to_timestamp((filter -> 'until')::float8))
     and (not filter ? 'meta' or (j.meta @> (filter -> 'meta')) is true)
     and (not filter ? 'error' or (conveyor.error_type(j) = filter ->> 'error') is true)
     and (not filter ? 'data' or j.data @> (filter -> 'data'))
     and (not filter ? 'text' or concat_ws(
            E'\n', j.name, j.group_name, j.dedup_key, nullif(j.data, 'null'), j.meta, j.result,
            jsonb_path_query_array(j.errors, '$[*].type'), jsonb_path_query_array(j.errors, '$[*].message')
          ) collate "C" ~ (filter ->> 'text'))
$$;

-- Up to `effort` jobs whose payloads contain `part`, or null without the optional index that the manual describes.
create function conveyor.read_index_on_data(part jsonb, effort integer) returns bigint[] language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = on set plan_cache_mode = force_custom_plan set jit = off as $$
begin
  perform from pg_index i
  join pg_attribute a on (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0])
  join pg_opclass c on c.oid = i.indclass[0]
  where i.indrelid = to_regclass(format('%I.jobs', 'conveyor')) and i.indisvalid and i.indpred is null
    and a.attname = 'data' and c.opcname in ('jsonb_path_ops', 'jsonb_ops')
    and c.opcmethod = (select oid from pg_am where amname = 'gin');
  if not found then
    return null;
  end if;
  return array(select id from conveyor.jobs where data @> part limit effort);
end $$;

-- Ids among which every match lies, from the first index that holds fewer than `effort` of them, or else null.
create function conveyor.read_an_index(filter jsonb, effort integer) returns bigint[] language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  queue constant text := filter ->> 'queue_name';
  job_name constant text := filter ->> 'job_name';
  since constant timestamptz := to_timestamp((filter -> 'since')::float8);
  until constant timestamptz := to_timestamp((filter -> 'until')::float8);
  states constant text[] := coalesce(translate(filter ->> 'states', '[]', '{}'),
    '{waiting,delayed,waiting-children,active,completed,failed,cancelled}');
  ids bigint[];
  each_state text;
begin
  if filter ? 'parent_id' then
    ids := array(select id from conveyor.jobs where parent_id = (filter -> 'parent_id')::bigint limit effort);
    if cardinality(ids) < effort then return ids; end if;
  end if;
  if filter ? 'data' then
    ids := conveyor.read_index_on_data(filter -> 'data', effort);
    if cardinality(ids) < effort then return ids; end if;
  end if;
  if filter ? 'group' then
    ids := array(
      select id from unnest(states || '{ordered}') wanted, lateral (
        select id from conveyor.grouped_jobs
        where (queue is null or queue_name = queue) and stage = wanted and group_name = filter ->> 'group' offset 0) each
      limit effort);
    if cardinality(ids) < effort then return ids; end if;
  end if;
  if not filter ?| '{queue_name,job_name,states,since,until}' then
    return null;
  end if;
  ids := '{}';
  foreach each_state in array states loop
    ids := ids || array(
      select id from conveyor.jobs
      -- The subquery hides a delayed job's state, so that jobs_due, which has no names, is not chosen.
      where case each_state when 'waiting' then state = 'waiting' else state <> 'waiting' and state = (select each_state) end
        and (queue is null or queue_name = queue) and (job_name is null or name = job_name)
        and (each_state not in ('completed', 'failed', 'cancelled')
             or (since is null or finished_at >= since) and (until is null or finished_at <= until))
      limit effort - cardinality(ids));
    if cardinality(ids) = effort then return null; end if;
  end loop;
  return ids;
end $$;

-- The range of ids that lies past `after`, as far as `through`, going up for a `step` of 1 and down for -1. If an
-- index can narrow that range, `ids` are the first `most` candidates in it, in order.
create function conveyor.find_candidates(
  filter jsonb, after bigint, through bigint, step integer, effort integer, most integer,
  out lowest bigint, out highest bigint, out ids bigint[]
) language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
  select min(id), max(id) into lowest, highest from conveyor.jobs;
  if lowest is null or step = 1 and after >= highest or step = -1 and after <= lowest then
    lowest := null;
    return;
  elsif step = 1 then
    lowest := greatest(lowest, after + 1);
    highest := least(highest, through);
  else
    lowest := greatest(lowest, through);
    highest := least(highest, after - 1);
  end if;
  ids := conveyor.read_an_index(filter, effort);
  if ids is not null then
    ids := array(select id from unnest(ids) id where id between lowest and highest order by id * step limit most);
  end if;
end $$;

-- The first `wanted` matches from `start` to `finish`, in that order, among the candidates if there are any. After
-- `patience` seconds it opens no more jobs, and `stopped_at` is the first that it has left. It always opens `start`.
create function conveyor.scan_jobs(
  filter jsonb, candidates bigint[], start bigint, finish bigint, wanted integer, patience float8,
  out ids bigint[], out stopped_at bigint
) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  stop_at constant timestamptz := clock_timestamp() + make_interval(secs => patience);
  step constant integer := case when start <= finish then 1 else -1 end;
begin
  -- A job that is left counts towards the limit, which is what ends the scan.
  select coalesce(array_agg(id) filter (where verdict = 'match'), '{}'), step * min(step * id) filter (where verdict = 'left')
  into ids, stopped_at from (
    select * from (
      select id, case when clock_timestamp() > stop_at and id <> start then 'left'
                      when conveyor.job_matches(j, filter) then 'match' end as verdict
      from conveyor.jobs j
      where case when candidates is null then id between least(start, finish) and greatest(start, finish)
                 else id = any (candidates) end
      order by case when step = 1 then id end, case when step = -1 then id end desc offset 0) judged
    where verdict is not null limit wanted) kept;
  -- A clock that is set back could let later jobs be opened. The next call finds those again.
  if stopped_at is not null then
    ids := array(select id from unnest(ids) id where step * id < step * stopped_at);
  end if;
end $$;

create function conveyor.matching_among(ids bigint[], filter jsonb) returns bigint[] language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_custom_plan set jit = off as $$
begin
  if ids = '{}' then  -- The planner takes an empty list to imply the condition of any partial index, and may read all of one.
    return ids;
  end if;
  return array(select id from conveyor.jobs j where id = any (ids) and conveyor.job_matches(j, filter) is true);
end $$;

-- The jobs that an action on `ids` would change, with their descendants. It would also lock `above`, and the keys of `keyed`.
create function conveyor.reach_of(
  action text, ids bigint[], states text[], out reached bigint[], out keyed bigint[], out above bigint[]
) language plpgsql stable set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  if action ^@ 'retry' then
    select * into reached, keyed, above from conveyor.jobs_to_restart(ids, 'completed' = any (states));
  elsif action = 'cancel' then
    reached := conveyor.unfinished_among(conveyor.with_descendants(conveyor.unfinished_among(ids)));
  elsif action = 'promote' then  -- A job that waits only for signals or children stays as it is.
    reached := array(select id from conveyor.jobs where id = any (ids) and (
      has_steps is not true or (select bool_or(kind = 'sleep') from conveyor.awaited_steps(id)) is not false) is true);
  else
    reached := conveyor.with_descendants(conveyor.removable_jobs(ids, states, action));
    reached := array(select id from conveyor.jobs where id = any (reached) and (state <> 'active') is true);
  end if;
  reached := coalesce(reached, '{}');
end $$;

-- Locks all that the action reaches, and then applies it to those of `ids` that still match. It returns the jobs that
-- it has changed, those of them that matched or were running, and others that a later batch must leave alone.
create function conveyor.change_jobs(
  action text, ids bigint[], filter jsonb, is_dry_run boolean,
  out reached bigint[], out matching bigint[], out running bigint[], out disowned bigint[]
) language plpgsql
set lock_timeout = '5s' set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  states constant text[] := translate(filter ->> 'states', '[]', '{}');
  keyed bigint[];
  above bigint[];
  changed bigint[];
begin
  select * into reached, keyed, above from conveyor.reach_of(action, ids, states);
  if not is_dry_run then
    perform conveyor.lock_jobs(reached || above, coalesce(keyed, '{}'));
  end if;
  matching := conveyor.matching_among(reached, filter);
  if action = 'clean' and matching <> ids then  -- A child that could not go alone counts as a descendant.
    matching := conveyor.removable_jobs(matching, states, action);
  end if;
  ids := conveyor.common_ids(ids, matching);
  if matching <> reached then  -- One that no longer matches is spared, and so are its descendants.
    reached := (conveyor.reach_of(action, ids, states)).reached;
  end if;
  running := case action when 'cancel' then array(
    select id from conveyor.jobs where id = any (reached) and (state = 'active') is true) else '{}' end;
  disowned := '{}';
  if is_dry_run then
    return;
  end if;

  if action = 'retry' then
    changed := conveyor.restart_with_flows(ids, 'completed' = any (states));
  elsif action = 'retry afresh' then
    changed := conveyor.restart_afresh(ids, 'completed' = any (states));
    disowned := array(select unnest(changed) except select unnest(reached));
  elsif action = 'cancel' then
    perform conveyor.cancel_jobs(ids);
  elsif action = 'promote' then
    update conveyor.jobs set state = 'waiting', run_at = statement_timestamp()
    where id = any (ids) and (has_steps is not true) is true;
    perform conveyor.promote_job(queue_name, id) from conveyor.jobs where id = any (ids) and has_steps is true;
  else
    changed := conveyor.remove_with_flows(ids, states, action);
  end if;
  reached := conveyor.common_ids(reached, coalesce(changed, reached));
end $$;

-- Deletes jobs that ended in one state, after `since` and longer than `retention` ago. It works for
-- about `patience`, and returns where the next call must go on, or a null name once the sweep is done.
-- It also counts the names that it has looked at, and the jobs that are due but must be kept.
create function conveyor.prune_jobs(
  queue text, ending text, retention interval, since timestamptz, patience interval,
  inout at_name text, inout at_time timestamptz, out cutoff timestamptz, out names integer, out kept integer
) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  stop_at timestamptz := clock_timestamp() + patience;
  -- A call cannot stop among the kept jobs of the instant that it began at, as it would gain nothing.
  has_advanced boolean := at_time is null;
  job record;
  parent bigint;
  is_needed boolean := false;
  chunk tid[] := '{}';
  chunk_bytes bigint := 0;
  chunk_size integer := 1;
  set_aside integer;  -- null if all that is due has been counted: see statistics.sql
begin
  cutoff := statement_timestamp() - retention;
  names := 0;
  kept := 0;
  set_aside := case when cutoff > conveyor.counted_until(queue) then 0 end;
  set constraints all immediate;  -- so that the clock also counts an application's deferred triggers
  <<sweep>> loop
    if at_time is null then
      exit when clock_timestamp() > stop_at and at_name is not null;
      select name, finished_at into at_name, at_time from conveyor.jobs
      where state = ending and state <> 'waiting' and queue_name = queue and name > coalesce(at_name, '')
      order by name, finished_at limit 1;
      exit when not found;
      names := names + 1;
      at_time := case when at_time < cutoff then greatest(at_time, since) end;
      continue when at_time is null;
    end if;

    for job in
      select ctid, id, has_steps, finished_at, parent_id, dedup_until,
             ordered and ending = 'failed' and exists (
               select from conveyor.group_pauses_covering(queue, '__all__', j.group_name)
               where hold = conveyor.hold_of_job(j.id) offset 0) as holds_group,
             pg_column_size(data)::bigint + coalesce(pg_column_size(result), 0) + coalesce(pg_column_size(errors), 0)
               + coalesce(pg_column_size(logs), 0) + coalesce(pg_column_size(progress), 0) as bytes
      from conveyor.jobs j
      where state = ending and state <> 'waiting' and queue_name = queue and name = at_name
        and finished_at >= at_time and finished_at < cutoff
      order by finished_at
    loop
      if job.finished_at > at_time then
        at_time := job.finished_at;
        has_advanced := true;
        exit sweep when clock_timestamp() > stop_at;
      end if;
      if job.parent_id is distinct from parent then
        parent := job.parent_id;
        is_needed := conveyor.is_needed_by(parent);
      end if;
      if is_needed or job.holds_group or job.dedup_until > statement_timestamp() then
        kept := kept + 1;
        continue;
      elsif not has_advanced then
        has_advanced := true;
        stop_at := clock_timestamp() + patience;
      end if;
      chunk := chunk || job.ctid;
      chunk_bytes := chunk_bytes + job.bytes;
      if job.has_steps then  -- They go with it, and each counts as 500 bytes of a payload.
        chunk_bytes := chunk_bytes + (select coalesce(sum(500 + coalesce(pg_column_size(result), 0)), 0)
                                      from conveyor.steps where job_id = job.id);
      end if;
      -- Chunks start small, as nothing tells beforehand how long a trigger takes.
      if cardinality(chunk) >= chunk_size or chunk_bytes > 1000000 then
        set_aside := conveyor.delete_unlocked(chunk, set_aside);
        chunk := '{}';
        chunk_bytes := 0;
        chunk_size := least(2 * chunk_size, 64);
        exit sweep when clock_timestamp() > stop_at;
      end if;
    end loop;
    at_time := null;
    has_advanced := true;
  end loop;
  if chunk <> '{}' then
    set_aside := conveyor.delete_unlocked(chunk, set_aside);
  end if;
end $$;

-- A row that has changed since it was read is no longer at that location, and so is left. It sets aside a sample of
-- the jobs that were not yet counted, and takes few from each chunk once `set_aside` is large.
create function conveyor.delete_unlocked(locations tid[], inout set_aside integer)
language plpgsql as $$
begin
  locations := array(select ctid from conveyor.jobs where ctid = any (locations) for update skip locked);
  if set_aside is not null then
    set_aside := set_aside + conveyor.set_endings_aside(locations, case when set_aside > 200 then 1 else 64 end);
  end if;
  delete from conveyor.jobs where ctid = any (locations);
end $$;

-- The failed ordered job that a pause of a group stands for, if it is such a pause.
create function conveyor.failed_job_of(hold text, paused_by text) returns bigint language sql immutable
  return case when conveyor.is_order_hold(paused_by, hold) and length(hold) <= 22 then substr(hold, 5)::bigint end;

create function conveyor.is_group_held(queue text, name text, wanted text) returns boolean language plpgsql stable strict
set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return exists (select from conveyor.group_pauses_covering(queue, name, wanted));
end $$;

-- Whether a queue has a grouped job that is unfinished or failed. It spares other queues the counts below.
create function conveyor.has_groups(queue text) returns boolean language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return exists (select from conveyor.grouped_jobs
                 where queue_name = queue and stage in ('active', 'delayed', 'failed', 'ordered', 'waiting'));
end $$;

-- Each grouped job that is unfinished or failed, with how it is counted. `own` is what it would be with
-- no pause and no job ahead. An ordered job cannot start before its group's head, so it is held while
-- the head is held, and delayed while the head waits for a time or for children.
--
-- Callers turn nested loops off, so that the pauses are read once, whatever the statistics say.
create function conveyor.group_standings(queue text)
returns table (group_name text, name text, own text, standing text, due_at timestamptz) language sql stable as $$
  with jobs as not materialized (
    select *, case when state = 'active' then case when conveyor.is_silent(worker_id) then 'waiting' else 'running' end
                   when state = 'delayed' and run_at <= statement_timestamp() then 'waiting' else state end as own
    from conveyor.grouped_jobs where queue_name = queue and not conveyor.is_expired(state, expires_at)
  ), lined_up as (
    select group_name, name, own, greatest(created_at, run_at) as due_at, null as head_name, null as head_own
    from jobs where stage in ('active', 'delayed', 'failed', 'waiting')
    union all
    select group_name, name, own, greatest(created_at, run_at), first_value(name) over line, first_value(own) over line
    from jobs where stage = 'ordered' window line as (partition by group_name order by lane, rank, id rows unbounded preceding)
  ), paused as (
    select group_name, array_agg(job_name) || array_agg(alias) as names from conveyor.paused_groups
    left join (select job_name, alias from conveyor.job_aliases where queue_name = queue) aliases using (job_name)
    where queue_name in (queue, '__all__') and (expires_at is null or expires_at > statement_timestamp())
    group by group_name
  ), held (name) as materialized (select conveyor.held_names(queue))
  select group_name, name::text, own, case
    when own <> 'waiting' then own
    when (select '__all__' in (table held)) or name in (table held)
         or '__all__' = any (names) or name = any (names) then 'held'
    when head_own is null or head_own = 'running' then own
    when head_name in (table held) or head_name = any (names) then 'held'
    when head_own <> 'waiting' then 'delayed'
    else own end, due_at
  from lined_up left join paused using (group_name)
$$;

-- What groups change in a queue's backlog: of each name's due jobs, those that are held and those
-- that wait behind a delayed head, and when the oldest of the rest became due.
create function conveyor.count_grouped(queue text) returns table (job_name text, held bigint, behind bigint, since timestamptz)
language plpgsql stable rows 1
set enable_seqscan = off set enable_nestloop = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  if conveyor.has_groups(queue) then
    return query
      select name, count(*) filter (where standing = 'held'), count(*) filter (where standing = 'delayed'),
             min(due_at) filter (where standing = 'waiting')
      from (select * from conveyor.group_standings(queue) offset 0) jobs where own = 'waiting' group by name;
  end if;
end $$;

-- The busiest groups of a queue, by their unfinished jobs. `total_groups` counts those left out too.
-- With `containing`, it counts only those whose names have that text in any letter case, an exact match first.
create function conveyor.get_groups(queue_name text, most integer default 50, containing text default '') returns table (
  group_name text, waiting bigint, held bigint, delayed bigint, running bigint, failed bigint, paused boolean,
  concurrency integer, rate text, failed_job_id bigint, total_groups bigint
) language plpgsql stable rows 50 set enable_seqscan = off set enable_nestloop = off set jit = off
set plan_cache_mode = force_generic_plan set work_mem = '64MB' as $$
#variable_conflict use_column
declare
  queue constant text := queue_name;
begin
  if (most >= 0) is not true then
    raise check_violation using message = 'the number of groups to list must be 0 or more';
  elsif conveyor.has_groups(queue) then
    return query
      with counted as materialized (
        select group_name, count(*) filter (where standing <> 'failed') as unfinished,
               count(*) filter (where standing = 'waiting') as waiting, count(*) filter (where standing = 'held') as held,
               count(*) filter (where standing = 'delayed') as delayed, count(*) filter (where standing = 'running') as running,
               count(*) filter (where standing = 'failed') as failed
        from (select * from conveyor.group_standings(queue)
              where containing = '' or strpos(lower(group_name collate "default"), lower(containing)) > 0 offset 0) jobs
        where standing <> 'waiting-children' group by group_name)
      select group_name, waiting, held, delayed, running, failed,
             (select count(*) > 0 from conveyor.group_pause_status p
              where p.group_name = busiest.group_name and (p.queue_name in (queue, '__all__')) is true),
             (select concurrency::integer from conveyor.limit_of_group(queue, group_name)),
             (select rate from conveyor.limit_of_group(queue, group_name)),
             (select min(conveyor.failed_job_of(hold, paused_by))
              from conveyor.group_pauses_covering(queue, '__all__', group_name)),
             (select count(*) from counted)
      from (select * from counted
            order by group_name <> containing, unfinished desc, failed desc, group_name limit most) busiest
      order by group_name <> containing, unfinished desc, failed desc, group_name;
  end if;
end $$;

-- The jobs of one group that a pause covers: those that are due, or else those that are active.
create function conveyor.count_covered(queue text, job_name text, wanted text, is_active boolean) returns bigint
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return (
    select sum(case when is_active and each_stage = 'ordered' then (
      select count(*) from conveyor.ordered_head(each_queue, wanted)
      where state = 'active' and conveyor.name_covers(job_name, each_queue, name)
    ) else (
      select count(*) from conveyor.grouped_jobs
      where (queue_name, stage, group_name) = (each_queue, each_stage, wanted)
        and (conveyor.name_covers(job_name, each_queue, name) and not conveyor.is_expired(state, expires_at)
             and (is_active or state = 'waiting' or state = 'delayed' and run_at <= statement_timestamp())) is true) end)
    from unnest(conveyor.queues_of(queue)) each_queue,
         unnest(case when is_active then '{active,ordered}' else '{waiting,delayed,ordered}' end::text[]) each_stage);
end $$;

-- As pause_status, for the pauses of groups. Only the rows that are returned are counted.
create view conveyor.group_pause_status as
  select queue_name, job_name, group_name, hold, reason, paused_by, paused_at, expires_at,
         date_trunc('second', statement_timestamp() - paused_at) as age,
         conveyor.count_covered(queue_name, job_name, group_name, false) as held,
         conveyor.count_covered(queue_name, job_name, group_name, true) as running,
         conveyor.failed_job_of(hold, paused_by) as failed_job_id
  from conveyor.paused_groups where expires_at is null or expires_at > statement_timestamp();

-- How many groups of each queue have a pause, and a failed ordered job's; and how many rows there are
-- of each kind that `status` lists only in part.
create function conveyor.count_group_totals()
returns table (queue text, paused bigint, held_by_failure bigint, pauses bigint, limits bigint, ramps bigint)
language plpgsql stable rows 10 set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return query
    select queue_name::text, sum(c.paused)::bigint, sum(c.failed)::bigint, sum(c.pauses)::bigint,
           sum(c.limits)::bigint, sum(c.ramps)::bigint
    from (
      select queue_name, count(distinct group_name), count(distinct group_name) filter (where failed_job_id is not null),
             count(*), 0, 0
      from conveyor.group_pause_status group by 1
      union all
      select queue_name, 0, 0, 0, count(*), 0 from conveyor.group_limits group by 1
      union all
      select queue_name, 0, 0, 0, 0, count(*) from conveyor.ramp_status where group_name <> '__all__' group by 1
    ) c (queue_name, paused, failed, pauses, limits, ramps) group by 1;
end $$;

-- What group_standings() says of one job that is due, for callers that cannot read the whole queue.
create function conveyor.standing_of(queue text, job_name text, wanted text, is_ordered boolean)
returns table (standing text) language sql stable as $$
  select case
    when wanted is null then 'waiting'
    when exists (select from conveyor.group_pauses_covering(queue, job_name, wanted)) then 'held'
    when not is_ordered then 'waiting'
    else (select case when state = 'active' then 'waiting'
                      when name <> job_name and (conveyor.is_held(queue, name) or conveyor.is_group_held(queue, name, wanted))
                        then 'held'
                      when state = 'waiting' or state = 'delayed' and run_at <= statement_timestamp() then 'waiting'
                      else 'delayed' end
          from conveyor.ordered_head(queue, wanted)) end
  offset 0
$$;

-- A sample with many jobs is thinned to about 8,000 before each one's group is looked up.
create function conveyor.estimate_crowds() returns setof conveyor.crowd language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return query
    with seen as materialized (
      select page, weight, (job).queue_name, (job).name, (job).state, (job).group_name, (job).ordered, (job).due_at
      from conveyor.sample_pages() where (job).state in ('waiting', 'delayed', 'failed')
    ), sample as materialized (
      select page, weight * thinning as weight, queue_name::text, name::text, state::text, group_name, ordered,
             due_at, standing
      from (select count(*) / 8000 + 1 from seen having sum(weight) >= conveyor.least_crowd()) t (thinning), seen,
           conveyor.standing_of(queue_name, name, case when state = 'waiting' then group_name end, ordered)
      where page % thinning = 0)
    select queue_name, name, null, state, sum(weight)::bigint,
           coalesce(sum(weight) filter (where standing = 'held'), 0)::bigint,
           (sum(case standing when 'delayed' then weight else 0 end) filter (where ordered))::bigint,
           min(due_at::timestamptz) filter (where state = 'waiting' and standing = 'waiting'), count(group_name) > 0
    from sample group by queue_name, name, state having conveyor.is_evidence(count(*), count(distinct page))
    union all
    select queue_name, coalesce(name, '__all__'), group_name, 'waiting', sum(weight)::bigint, 0, 0, null, true
    from sample where state = 'waiting' and group_name is not null
    group by queue_name, group_name, rollup (name) having conveyor.is_evidence(count(*), count(distinct page));
end $$;

create function conveyor.crowds_in(crowds conveyor.crowd[], queue text) returns setof conveyor.crowd
language sql immutable rows 1 as $$
  select * from unnest(crowds) where queue_name = queue and group_name is null
$$;

-- The ranges of names that lie between the crowds of one state. Neither end belongs to its range.
create function conveyor.names_around(crowds conveyor.crowd[], queue text, wanted text)
returns table (above text, below text) language sql immutable as $$
  select coalesce(lag(name) over (order by name), ''), name
  from (select name from conveyor.crowds_in(crowds, queue) where state = wanted
        union all select repeat(E'\xf4\x8f\xbf\xbf', 64)) ends
$$;

-- count_grouped(), with the estimates of the crowds in place of their jobs.
create function conveyor.count_grouped_around(queue text, crowds conveyor.crowd[])
returns table (job_name text, held bigint, behind bigint, since timestamptz) language plpgsql stable rows 1
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  if not exists (select from conveyor.crowds_in(crowds, queue) where has_groups) then
    return query
      select * from conveyor.count_grouped(queue)
      union all
      select name, 0, 0, c.since from conveyor.crowds_in(crowds, queue) c;
    return;
  end if;
  return query
    select name, c.held, c.behind, c.since from conveyor.crowds_in(crowds, queue) c
    union all
    select name, count(*) filter (where standing = 'held'), count(*) filter (where standing = 'delayed'),
           min(due_at::timestamptz) filter (where standing = 'waiting')
    from (select j.* from conveyor.names_around(crowds, queue, 'waiting'),
            lateral (select * from conveyor.job_times
                     where state = 'waiting' and queue_name = queue and name > above and name < below offset 0) j
          union all
          (select * from conveyor.job_times where state = 'delayed' and queue_name = queue and run_at <= statement_timestamp())
          offset 0) due,
         conveyor.standing_of(queue, name, group_name, ordered)
    where group_name is not null and not conveyor.is_expired(state, expires_at) group by name;
end $$;

-- It counts from the indexes, whatever the planner believes, as most rows are finished jobs. A job
-- that is due counts as waiting even if no worker is there to promote it. An active job whose
-- worker has gone silent is counted once more, as 'abandoned'. One that has expired is not counted.
-- The estimates in `crowds` stand in for their jobs, which are not read.
create function conveyor.count_backlog(queue text, crowds conveyor.crowd[]) returns table (name text, state text, jobs bigint)
language plpgsql stable rows 10 set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return query
    select c.name, c.state, c.jobs from conveyor.crowds_in(crowds, queue) c
    union all
    select counted.* from conveyor.names_around(crowds, queue, 'waiting'), lateral (
      select j.name::text, 'waiting', count(*) from conveyor.jobs j
      where j.state = 'waiting' and queue_name = queue and j.name > above and j.name < below group by j.name) counted
    union all
    select counted.* from unnest('{delayed,active,failed}'::text[]) wanted, conveyor.names_around(crowds, queue, wanted), lateral (
      select j.name::text, wanted, count(*) from conveyor.jobs j
      where j.state = wanted and j.state <> 'waiting' and queue_name = queue and j.name > above and j.name < below
      group by j.name) counted
    union all
    select due.name::text, moved.state, moved.sign * due.jobs
    from (select j.name, count(*) as jobs from conveyor.jobs j
          where j.state = 'delayed' and queue_name = queue and run_at <= statement_timestamp() group by 1) due,
         (values ('waiting', 1), ('delayed', -1)) moved (state, sign)
    union all
    select j.name::text, case when j.state = 'waiting' or run_at <= statement_timestamp() then 'waiting' else 'delayed' end, -count(*)
    from conveyor.jobs j
    where (j.state = 'waiting' or j.state = 'delayed') and queue_name = queue and expires_at <= statement_timestamp()
      and (select due from conveyor.count_due_expiries(queue, 1)) > 0
    group by 1, 2
    union all
    select claimed.name::text, 'abandoned', claimed.jobs
    from (select j.name, worker_id, count(*) as jobs from conveyor.jobs j
          where j.state = 'active' and queue_name = queue group by 1, 2 offset 0) claimed
    where conveyor.is_silent(worker_id);
end $$;

-- When the ungrouped job of this name that has waited longest became due. It reads each waiting one, or the
-- first `most`. The name of a delayed one is written as a range and sorted on, so that only the index by name fits.
create function conveyor.waiting_since(queue text, wanted text, most integer) returns timestamptz language plpgsql stable
set enable_seqscan = off set enable_sort = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return (
    select min(greatest(created_at, run_at)) from (
      (select created_at, run_at, expires_at from conveyor.jobs
       where queue_name = queue and state = 'waiting' and name = wanted and num_nonnulls(group_name) = 0
       order by priority, id limit most)
      union all
      (select created_at, run_at, expires_at from conveyor.jobs
       where queue_name = queue and state = 'delayed' and name >= wanted and name <= wanted
         and run_at <= statement_timestamp() and group_name is null
       order by name, run_at offset 0)) due
    where not conveyor.is_expired('waiting', expires_at));
end $$;

-- The jobs whose children, or the job ahead with their key, have finished since a worker last looked.
-- See flows.sql. It runs as its owner, since an operator may read neither keys nor flow_checks.
create function conveyor.count_unblocked()
returns table (queue text, job_name text, is_due boolean, is_group_held boolean, jobs bigint)
language plpgsql stable rows 1 security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return query
    with checks as materialized (select * from conveyor.flow_checks order by parent_id)
    select queue_name::text, name::text, run_at <= statement_timestamp(),
           conveyor.is_group_held(queue_name, name, group_name), count(*)
    from conveyor.jobs j
    where id = any (array(
        select parent_id from checks
        union
        select conveyor.next_in_line(queue_name, dedup_key, keys.job_name, group_name)
        from (select distinct queue_name, dedup_key, c.job_name, group_name from checks c where dedup_key is not null) keys))
      and case when state <> 'waiting-children' or conveyor.is_expired(state, expires_at) then false
               when dedup_key is not null then conveyor.job_ahead(j) is null
               else not conveyor.must_wait_for_children(id, on_child_failure) end
    group by 1, 2, 3, 4;
end $$;
comment on function conveyor.count_unblocked() is 'conveyor-pg: anyone may run it';

-- The schedules that are due to add a job. It runs as its owner, since an operator may not read schedules.
create function conveyor.find_due_schedules() returns table (queue text, job_name text, is_group_held boolean, due_at timestamptz)
language plpgsql stable rows 1 security definer set search_path = pg_catalog, pg_temp set jit = off as $$
begin
  return query
    select queue_name::text, job ->> 'name', conveyor.is_group_held(queue_name, job ->> 'name', job -> 'groups' ->> 0),
           next_run_at::timestamptz
    from conveyor.schedules s where next_run_at <= statement_timestamp() and conveyor.tick_adds_job(s);
end $$;
comment on function conveyor.find_due_schedules() is 'conveyor-pg: anyone may run it';

-- The work of each name. `runnable` is all that a worker would start, limits
-- apart, if there were one. So it includes what only a worker can make waiting: the jobs of a worker
-- that has died, those that have just been unblocked, and the schedules that are due. Under a pause,
-- of its name or of its group, all of that is `held` instead. An ordered job is held or delayed while
-- the head of its group is.
create function conveyor.sum_backlog(crowds conveyor.crowd[]) returns table (
  queue_name text, name text, paused boolean, runnable bigint, held bigint, delayed bigint, running bigint, failed bigint,
  oldest_runnable_age interval, abandoned bigint, due_schedules bigint
) language sql stable as $$
  with counted as (
    select queue_name collate "C", c.name collate "C", c.state, c.jobs, c.held, c.behind, c.since
    from conveyor.known_queues() q (queue_name), lateral (
      select *, 0 as held, 0 as behind, null::timestamptz as since from conveyor.count_backlog(queue_name, crowds)
      union all
      select job_name, null::text as state, 0, held, behind, since from conveyor.count_grouped_around(queue_name, crowds)) c
    union all
    select queue, job_name, case when is_due then 'waiting' else 'delayed' end, jobs,
           case when is_due and is_group_held then jobs end, 0, null::timestamptz as since
    from conveyor.count_unblocked()
    union all
    select queue, job_name, 'scheduled' as state, 1, is_group_held::integer, 0, case when is_group_held is not true then due_at end
    from conveyor.find_due_schedules()
  ), summed as (
    select queue_name, name, conveyor.is_held(queue_name, name) as paused,
           (coalesce(sum(jobs) filter (where state in ('waiting', 'abandoned', 'scheduled')), 0) - sum(behind))::bigint as ready,
           coalesce(sum(held), 0)::bigint as held_by_group,
           (coalesce(sum(jobs) filter (where state = 'delayed'), 0) + sum(behind))::bigint as delayed,
           coalesce(sum(jobs) filter (where state = 'active'), 0)::bigint as active,
           coalesce(sum(jobs) filter (where state = 'failed'), 0)::bigint as failed,
           coalesce(sum(jobs) filter (where state = 'abandoned'), 0)::bigint as abandoned,
           count(*) filter (where state = 'scheduled') as due_schedules, min(since) as since
    from counted group by queue_name, name)
  select queue_name, name, paused, case when paused then 0 else greatest(ready - held_by_group, 0) end as runnable,
         case when paused then ready else held_by_group end as held, greatest(delayed, 0), active - abandoned as running, failed,
         case when ready > held_by_group and not paused then
           greatest(statement_timestamp() - least(since, conveyor.waiting_since(queue_name, name, (
             select 1000 from conveyor.crowds_in(crowds, summed.queue_name) c where (c.name, c.state) = (summed.name, 'waiting')))), '0')
         end as oldest_runnable_age,
         abandoned, due_schedules
  from summed
$$;

create view conveyor.backlog as
  select queue_name collate "C", name collate "C", paused, runnable, held, delayed, running, failed, oldest_runnable_age,
         abandoned, due_schedules
  from conveyor.sum_backlog('{}');

-- The waiting and the active jobs of each target that may be paused.
create function conveyor.sum_paused(crowds conveyor.crowd[])
returns table (queue_name text, job_name text, held bigint, running bigint, is_estimate boolean) language sql stable as $$
  with paused_queues as materialized (
    select queue_name from conveyor.known_queues() q (queue_name)
    where exists (select from conveyor.held_names(q.queue_name)))
  select coalesce(queue_name, '__all__'), job_name, (sum(jobs) filter (where state = 'waiting'))::bigint,
         (sum(jobs) filter (where state = 'active'))::bigint,
         bool_or((queue_name, name, 'waiting') in (select c.queue_name, c.name, c.state from unnest(crowds) c where group_name is null))
  from paused_queues, conveyor.count_backlog(queue_name, crowds),
       unnest(conveyor.pausable_names(queue_name, name) || '__all__'::text) job_name
  group by job_name, rollup (queue_name)
$$;

create view conveyor.pause_status as
  with totals as materialized (select * from conveyor.sum_paused('{}'))
  select queue_name, job_name, p.hold, p.reason, p.paused_by, p.paused_at, p.expires_at,
         date_trunc('second', statement_timestamp() - p.paused_at) as age,
         coalesce(t.held, 0) as held, coalesce(t.running, 0) as running
  from conveyor.active_pauses p left join totals t using (queue_name, job_name);

-- The queues of a target, each with the time from which its finished jobs are not yet counted.
create function conveyor.uncounted_from(queue text, since timestamptz) returns table (queue_name text, start timestamptz)
language sql stable as $$
  select q, greatest(since, conveyor.counted_until(q))
  from unnest(case queue when '__all__' then array(select conveyor.known_queues() union select queue_name from conveyor.uncounted_jobs)
                         else array[queue] end) q
$$;

-- A target's jobs that are due or running, or that have finished since `since` and are not yet counted. Those
-- that are due or running are merged by step. Unless `is_exact`, a state with very many is sampled by page.
create function conveyor.sample_uncounted(queue text, wanted text, since timestamptz, step interval, is_exact boolean)
returns table (job conveyor.sampled_job, is_estimate boolean) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
  queues text[] collate "C";  -- in order, so that width_bucket() finds a queue's place in `starts`
  starts timestamptz[];
  until constant timestamptz := date_bin(step, statement_timestamp(), 'epoch') + step;
  crowded text[] := '{}';
  crowd record;
begin
  select array_agg(queue_name order by queue_name collate "C"), array_agg(start order by queue_name collate "C")
  into queues, starts from conveyor.uncounted_from(queue, since);
  for crowd in
    select j.state, min(s.weight) as weight, array_agg(j.location) as locations
    from conveyor.sample_pages() s, lateral (select (s.job).*) j
    where not is_exact and queue in (j.queue_name, '__all__') and wanted in (j.name, '__all__')
      and (j.state = 'waiting' or j.finished_at >= starts[width_bucket(j.queue_name::text, queues)] and j.finished_at < until)
    group by 1 having sum(s.weight) >= conveyor.least_crowd() and conveyor.is_evidence(count(*), count(distinct page))
  loop
    crowded := crowded || crowd.state::text;
    return query
      select ('', j.state, j.due_at, j.started_at, j.finished_at, crowd.weight * picked.weight)::conveyor.sampled_job, true
      from conveyor.pick_places(cardinality(crowd.locations), 4000) picked,
           lateral (select state, due_at, case when state <> 'waiting' then started_at end as started_at, finished_at
                    from conveyor.job_times where location = crowd.locations[place] offset 0) j;
  end loop;
  return query
    select ('', 'waiting', came, went, null, count(*))::conveyor.sampled_job, false
    from (select due_at, null::timestamptz as started_at, name from conveyor.job_times
          where state = 'waiting' and queue_name = any (queues) and 'waiting' <> all (crowded)
          union all
          select due_at, null, name from conveyor.job_times
          where state = 'delayed' and queue_name = any (queues) and run_at <= statement_timestamp()
          union all
          select due_at, coalesce(started_at, due_at), name from conveyor.job_times
          where state = 'active' and queue_name = any (queues)) unfinished,
         lateral (select date_bin(step, greatest(due_at, since), 'epoch'), date_bin(step, started_at, 'epoch')) steps (came, went)
    where wanted = '__all__' or name = wanted group by came, went
    union all
    select ('', j.state, j.due_at, j.started_at, j.finished_at, j.weight)::conveyor.sampled_job, false
    from unnest('{completed,failed,cancelled}'::text[]) ending, unnest(queues, starts) q (queue_name, start),
         conveyor.sample_finished(q.queue_name, wanted, ending, q.start, until, step) j
    where ending <> all (crowded);
end $$;

-- The last `points` steps, on a fixed grid. `step` is a multiple of `resolution`. How many jobs waited at the
-- end of a step is the number that wait now, less every change since.
create function conveyor.get_activity(
  queue text, wanted text, resolution interval, step interval, points integer, is_exact boolean
) returns table (
  start timestamptz, completed bigint, failed bigint, waiting bigint, run_median interval, run_p95 interval, estimated text[]
) language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
  since constant timestamptz := date_bin(step, statement_timestamp(), 'epoch') - (points - 1) * step;
begin
  return query
    with uncounted as materialized (
      select (job).*, job, is_estimate from conveyor.sample_uncounted(queue, wanted, since, step, is_exact)
    ), owners (queue_name) as (
      select queue where queue <> '__all__' or wanted = '__all__'
      union all
      select distinct queue_name from conveyor.job_statistics
      where queue = '__all__' and wanted <> '__all__' and (name, length) = (wanted, resolution) and start >= since
    ), parts as (
      select start, completed, failed, cancelled, sampled, waiting_change, run_times
      from conveyor.tally(array(select job from uncounted), step) where start >= since
      union all
      select stored.* from owners, lateral (
        select date_bin(step, start, 'epoch'), completed, failed, cancelled, sampled, waiting_change, run_times
        from conveyor.job_statistics
        where (queue_name, name, length) = (owners.queue_name, wanted, resolution) and start >= since offset 0) stored
      union all
      select since + n * step, 0, 0, 0, 0, 0, null from generate_series(0, points - 1) n
    ), steps as materialized (
      select start, sum(completed)::bigint as completed, sum(failed)::bigint as failed,
             sum(sum(waiting_change)) over later as later_change,
             bool_or(sum(sampled) < sum(completed + failed + cancelled)) over later as is_later_sampled,
             conveyor.add_histograms(array_agg(run_times)) as run_times
      from parts group by start window later as (order by start desc rows between unbounded preceding and 1 preceding)
    ), guesses as materialized (
      select distinct state, date_bin(step, finished_at, 'epoch') as start from uncounted where is_estimate)
    select start, completed, failed,
           greatest(0, (select coalesce(sum(weight), 0) from uncounted where coalesce(started_at, finished_at) is null)
                       - coalesce(later_change, 0))::bigint,
           conveyor.percentile(run_times, 0.5), conveyor.percentile(run_times, 0.95),
           array(select state from guesses g where g.start = steps.start and state <> 'cancelled'
                 union select 'waiting' where is_later_sampled or 'waiting' in (select state from guesses) order by 1)
    from steps order by start limit points;
end $$;

-- Run times and waits since a time on the grid of `resolution`, for the `most` names that finished most jobs.
create function conveyor.get_run_times(queue text, wanted text, resolution interval, since timestamptz, most integer)
returns table (
  queue_name text, name text, completed bigint, failed bigint, run_median interval, run_p95 interval,
  wait_median interval, wait_p95 interval, is_sampled boolean, total_names bigint
) language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan
set work_mem = '64MB' as $$
#variable_conflict use_column
begin
  return query
    with parts as (
      select queue_name, name, completed, failed, cancelled, sampled, run_times, waits from conveyor.job_statistics
      where length = resolution and start >= since and name <> '__all__'
        and (queue = '__all__' or queue_name = queue) and (wanted = '__all__' or name = wanted)
      union all
      select u.queue_name, name, completed, failed, cancelled, sampled, run_times, waits
      from conveyor.uncounted_from(queue, since) u, conveyor.tally(array(
        select job from unnest('{completed,failed}'::text[]) ending,
          conveyor.sample_finished(u.queue_name, wanted, ending, u.start, statement_timestamp(), resolution) job), resolution)
    ), busiest as (
      select queue_name, name, sum(completed)::bigint as completed, sum(failed)::bigint as failed,
             array_agg(run_times) as run_times, array_agg(waits) as waits,
             sum(sampled) < sum(completed + failed + cancelled) as is_sampled, count(*) over () as total_names
      from parts group by 1, 2 having sum(completed + failed) > 0 order by sum(completed + failed) desc, 1, 2 limit most)
    select queue_name, name, completed, failed, conveyor.percentile(ran, 0.5), conveyor.percentile(ran, 0.95),
           conveyor.percentile(waited, 0.5), conveyor.percentile(waited, 0.95), is_sampled, total_names
    from busiest, conveyor.add_histograms(run_times) ran, conveyor.add_histograms(waits) waited
    order by completed + failed desc, 1, 2;
end $$;

-- Works out activity from the jobs that are still stored, for steps that are finer than the statistics.
-- A row counts the jobs that began to wait in one step after `since`, stopped waiting in another, and finished
-- in a third. Only a job's latest wait is known.
create or replace function conveyor.count_activity(queue text, job_name text, since timestamptz, step interval)
returns table (came timestamptz, went timestamptz, finished timestamptz, outcome text, jobs bigint)
language plpgsql stable set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
  queues constant text[] := conveyor.queues_of(queue);
begin
  return query
    select date_bin(step, greatest(created_at, run_at, since), since), null::timestamptz, null::timestamptz,
           null::text, count(*)
    from conveyor.jobs
    where queue_name = any (queues) and (job_name = '__all__' or name = job_name)
      and (state = 'waiting' or state = 'delayed' and run_at <= statement_timestamp())
    group by 1
    union all
    select date_bin(step, greatest(created_at, run_at, since), since),
           date_bin(step, greatest(started_at, since), since), null, null, count(*)
    from conveyor.jobs
    where state = 'active' and queue_name = any (queues) and (job_name = '__all__' or name = job_name)
    group by 1, 2
    union all
    select counted.*
    from unnest(queues) q, unnest('{completed,failed,cancelled}'::text[]) ending,
         conveyor.names_in_state(q, ending) known (name), lateral (
      select date_bin(step, greatest(created_at, run_at, since), since),
             date_bin(step, greatest(case when started_at >= run_at then started_at else finished_at end, since), since),
             date_bin(step, finished_at, since), ending, count(*)
      from conveyor.jobs j
      where state = ending and state <> 'waiting' and queue_name = q and j.name = known.name and finished_at >= since
      group by 1, 2, 3) counted
    where job_name in (known.name, '__all__');
end $$;

create function conveyor.most_passed_over() returns integer language sql immutable return 1000;

-- How many more jobs the limit and the ramp of a name, a group or both let start. Either may be '__all__'.
-- A rate counts for what it allows within a second, as workers that keep up leave its bucket empty.
create function conveyor.headroom(queue text, wanted_name text, wanted_group text) returns integer
language plpgsql stable as $$
declare
  room bigint;
  pace float8;
  span float8;
begin
  if wanted_group = '__all__' then
    select concurrency, per_second, period into room, pace, span
    from conveyor.limits where (queue_name, job_name) = (queue, wanted_name);
    if room is not null and wanted_name = '__all__' then
      room := room - (select count(*) from conveyor.jobs where state = 'active' and queue_name = queue);
    elsif room is not null then
      room := room - (select count(*) from conveyor.jobs where state = 'active' and queue_name = queue and name = wanted_name);
    end if;
  elsif wanted_name = '__all__' then
    select concurrency, per_second, period into room, pace, span from conveyor.limit_of_group(queue, wanted_group);
    if room is not null then
      room := room - (select running from conveyor.count_running(queue, wanted_group));
    end if;
  end if;
  if exists (select from conveyor.ramps where (queue_name, group_name, job_name) = (queue, wanted_group, wanted_name)) then
    select least(pace, min(per_second)), case when count(*) > 0 then least(span, 1) else span end into pace, span
    from conveyor.ramp_status where (queue_name, group_name, job_name) = (queue, wanted_group, wanted_name);
  end if;
  if pace is not null then
    select least(room, greatest(allowance, least(floor(tokens + refill), ceil(refill)))) into room
    from conveyor.gate_for(queue, wanted_name, wanted_group, null, pace, span, statement_timestamp());
  end if;
  return greatest(0, least(room, 1000000000));
end $$;

-- How many of a group's jobs of one name its pauses, its limit and its ramps let start.
create function conveyor.room_in_lane(queue text, name text, wanted_group text, has_group_gates boolean) returns integer
language plpgsql stable as $$
begin
  return case when exists (select from conveyor.group_pauses_covering(queue, name, wanted_group)) then 0
              when has_group_gates then least(conveyor.headroom(queue, '__all__', wanted_group),
                                              conveyor.headroom(queue, name, wanted_group))
              else 1000000000 end;
end $$;

-- Whether a job's group, if it has one, would let it start. A job that is yet to be added has no id.
create function conveyor.group_lets_start(
  queue text, name text, wanted_group text, is_ordered boolean, job_id bigint, has_group_gates boolean
) returns boolean language plpgsql stable as $$
begin
  if wanted_group is null then
    return true;
  end if;
  return conveyor.room_in_lane(queue, name, wanted_group, has_group_gates) > 0 and not (
    is_ordered and exists (select from conveyor.ordered_head(queue, wanted_group) where id is distinct from job_id));
end $$;

create function conveyor.offers_of_lane(queue text, wanted_name text, wanted_group text, most integer, has_group_gates boolean)
returns setof bigint language plpgsql stable as $$
declare
  room constant integer := least(most, conveyor.room_in_lane(queue, wanted_name, wanted_group, has_group_gates));
  reach constant integer := room + conveyor.most_passed_over();
begin
  if room > 0 then
    return query
      select id from conveyor.ordered_head(queue, wanted_group)
      where (state, name) = ('waiting', wanted_name) and not conveyor.is_expired(state, expires_at)
      union all
      (select case when is_live then id end from (
         select id, not conveyor.is_expired(state, expires_at) as is_live, row_number() over (rows unbounded preceding) as nth
         from (select id, state, expires_at from conveyor.grouped_jobs
               where (queue_name, stage, group_name, lane) = (queue, 'waiting', wanted_group, wanted_name)
               order by rank, id limit reach) first) judged
       where is_live or nth = reach limit room);
  end if;
end $$;

-- A name's jobs that are waiting with no group, that are delayed and due, and that have a ticket.
create function conveyor.offers_of_name(queue text, wanted text, room integer, has_group_gates boolean)
returns table (job_id bigint, its_group text) language plpgsql stable as $$
declare
  reach constant integer := room + conveyor.most_passed_over();
begin
  return query
    with ticketed as materialized (
      select group_name from conveyor.tickets where queue_name = queue and name >= wanted and name <= wanted
      order by name, priority, turn limit reach)
    select case when can_start then id end, group_name::text from (
      select id, null as group_name, not conveyor.is_expired(state, expires_at) as can_start,
             row_number() over (rows unbounded preceding) as nth
      from (select id, state, expires_at from conveyor.jobs
            where queue_name = queue and state = 'waiting' and name = wanted and num_nonnulls(group_name) between 0 and 0
            order by num_nonnulls(group_name), priority, id limit reach) waiting
      union all
      select id, group_name, not conveyor.is_expired(state, expires_at)
               and conveyor.group_lets_start(queue, wanted, group_name, ordered, id, has_group_gates),
             row_number() over (rows unbounded preceding)
      from (select id, state, expires_at, group_name, ordered from conveyor.jobs
            where queue_name = queue and state = 'delayed' and name >= wanted and name <= wanted
              and run_at <= statement_timestamp()
            order by name, run_at limit reach) due
      offset 0) judged
    where can_start or nth = reach
    union all
    select conveyor.offers_of_lane(queue, wanted, group_name, room, has_group_gates), group_name
    from (select group_name from ticketed group by group_name offset 0) groups
    union all
    select null, null from ticketed having count(*) = reach
    limit room;
end $$;

-- It may list a job twice. A schedule's job has a negative id.
create function conveyor.offers(queue text, most integer, has_group_gates boolean)
returns table (job_id bigint, its_name text, its_group text) language plpgsql stable as $$
declare
  reach constant integer := most + conveyor.most_passed_over();
  room integer;
  listed integer;
  total integer := 0;
begin
  return query
    select job.* from (select * from conveyor.canaries where queue_name = queue limit reach) pass, lateral (
      select id, name::text, group_name::text from conveyor.jobs
      where id = pass.job_id and (state = 'waiting' and not conveyor.is_expired(state, expires_at)
                                  and conveyor.pass_frees(pass, name, group_name)) is true offset 0) job;
  if conveyor.is_held(queue, '__all__') then
    return;
  end if;

  for its_name in select name from conveyor.waiting_heads(queue) union select conveyor.names_in_state(queue, 'delayed') loop
    continue when conveyor.is_held(queue, its_name);
    room := least(most, conveyor.headroom(queue, its_name, '__all__'));
    continue when room = 0;
    return query select o.job_id, its_name, o.its_group from conveyor.offers_of_name(queue, its_name, room, has_group_gates) o;
    get diagnostics listed = row_count;
    total := total + listed;
    exit when total >= reach;
  end loop;

  -- What only a worker can make waiting: the groups that have a check, the parents and the schedules.
  return query
    with checked as materialized (
      select group_name from conveyor.group_checks where queue_name = queue and due_at <= statement_timestamp() + '1 s'
      order by due_at limit reach
    ), parents as materialized (
      select parent_id from conveyor.flow_checks order by parent_id limit reach
    ), ticks as materialized (
      select s, job ->> 'name' as name, job -> 'groups' ->> 0 as group_name, job ? 'ordered' as ordered
      from conveyor.due_schedules(queue, null, null, reach) s)
    (select conveyor.offers_of_lane(queue, name, group_name, most, has_group_gates), name, group_name::text
     from (select group_name, name from (select group_name from checked group by group_name offset 0) groups,
                                        lateral (select distinct name from conveyor.lanes_of(queue, group_name)) lanes
           where not conveyor.is_held(queue, name) offset 0) lanes
     limit reach)
    union all
    select job.* from (select distinct parent_id from parents) checked_parents, lateral (
      select id, name::text, group_name::text from conveyor.jobs
      where id = checked_parents.parent_id and case
        when (queue_name, state) <> (queue, 'waiting-children') or dedup_key is not null or run_at > statement_timestamp()
             or conveyor.is_expired(state, expires_at) then false
        else not conveyor.must_wait_for_children(id, on_child_failure) and not conveyor.is_held(queue, name)
             and conveyor.group_lets_start(queue, name, group_name, ordered, id, has_group_gates) end offset 0) job
    union all
    select -row_number() over (), name, group_name from ticks
    where conveyor.tick_adds_job(s) and not conveyor.is_held(queue, name)
      and conveyor.group_lets_start(queue, name, group_name, ordered, null, has_group_gates)
    union all
    select null, null, null
    where reach in ((select count(*) from checked), (select count(*) from parents), (select count(*) from ticks));
end $$;

-- Whether someone waits for a job that has expired: its parent, the next in its order or with its key, or a
-- client that watches it. Any other can stay as it is until a worker comes.
create function conveyor.is_expiry_awaited(queue text) returns boolean language plpgsql stable as $$
declare
  reach constant integer := conveyor.most_passed_over();
  blocking constant bigint[] := array(
    select job_id from conveyor.expiries where queue_name || '' = queue and may_block and expires_at <= statement_timestamp()
    order by queue_name || '', expires_at limit reach);
  watched bigint[];
begin
  if not pg_is_in_recovery() then  -- A replica cannot read the watchers.
    watched := array(
      select unnest(coalesce(job_ids, array(
        select job_id from conveyor.expiries where queue_name = queue and expires_at <= statement_timestamp()
        order by expires_at, job_id limit reach)))
      from conveyor.watchers where queue_name = queue and expires_at > statement_timestamp());
  end if;
  return cardinality(blocking) = reach
      or (cardinality(watched) >= reach and (select due from conveyor.count_due_expiries(queue, reach)) = reach) is true
      or exists (select from conveyor.jobs where id = any (blocking || watched) and (
           conveyor.is_expired(state, expires_at)
           and (parent_id is not null or ordered or is_key_shared or id = any (watched))) is true);
end $$;

-- Whether a name has a job that is due, or that a worker might make so. The group may be '__all__'.
create function conveyor.may_have_job_to_try(queue text, wanted text, wanted_group text) returns boolean
language plpgsql stable as $$
begin
  return case when wanted_group <> '__all__' then conveyor.may_have_jobs(queue, wanted, wanted_group) else
      wanted = (select name from conveyor.jobs where queue_name = queue and state = 'waiting' and name >= wanted order by name limit 1)
      or (select run_at from conveyor.jobs where queue_name = queue and state = 'delayed' and name >= wanted and name <= wanted
          order by name, run_at limit 1) <= statement_timestamp()
      or exists (select from conveyor.flow_checks)
         and exists (select from conveyor.jobs where (state, queue_name, name) = ('waiting-children', queue, wanted)) end
    or exists (select from conveyor.due_schedules(queue, null, null, conveyor.most_passed_over()) where job ->> 'name' = wanted);
end $$;

-- Whether a breaker is due a step that could let jobs through.
create function conveyor.is_breaker_due(queue text) returns boolean language plpgsql stable as $$
declare
  reach constant integer := conveyor.most_passed_over();
begin
  return exists (
    with due as materialized (
      (select job_name::text, group_name from conveyor.breakers where queue_name = queue and retry_at <= statement_timestamp()
       order by retry_at limit reach)
      union all
      (select job_name, group_name from conveyor.breaker_checks where queue_name = queue and due_at <= statement_timestamp()
       order by due_at limit reach))
    select from due having count(*) >= reach
    union all
    select from due, lateral (
      select step from conveyor.breaker_steps(queue) s where (s.job_name, s.group_name) = (due.job_name, due.group_name)
      offset 0) next
    where step in ('test', 'close', 'wait')
      and not exists (select from conveyor.pauses_holding(queue, job_name, due.group_name) where hold <> 'breaker' offset 0)
      and exists (select from unnest(conveyor.stored_names(queue, job_name)) name
                  where conveyor.may_have_job_to_try(queue, name, due.group_name) offset 0));
end $$;

-- Whether a parent of this queue must fail or wake for a child, or a dedup_key may pass to the next job in line.
create function conveyor.has_jobs_to_judge(queue text) returns boolean language plpgsql stable as $$
begin
  return exists (
    select from (select * from conveyor.flow_checks order by parent_id limit conveyor.most_passed_over()) checks
    where queue_name = queue or exists (
      select from conveyor.jobs where id = checks.parent_id and case
        when (queue_name, state) = (queue, 'waiting-children') then dedup_key is not null
          or conveyor.fails_with_child(on_child_failure) and conveyor.child_in(id, '{failed,cancelled}') is not null
        when (queue_name, state, on_child_failure) = (queue, 'delayed', 'steps') then conveyor.has_children_to_collect(id) end offset 0));
end $$;

-- The jobs that are running or could start now, up to `most`, which should be the slots of as many workers as
-- there may be. It runs as its owner, so a role needs only USAGE on the schema and EXECUTE on this.
create function conveyor.demand(queue text, most integer default 1000) returns integer language plpgsql stable
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set enable_memoize = off
set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  has_group_gates constant boolean := exists (select from conveyor.group_limits where queue_name = queue)
                                   or exists (select from conveyor.ramps where queue_name = queue);
  room integer;
  active bigint;
  has_active boolean;
  startable bigint;
  has_given_up boolean;
begin
  perform conveyor.check_one_queue(queue, '__all__');
  if (most between 1 and 1000000) is not true then
    raise check_violation using message = format('most must be from 1 to 1,000,000, not %s', coalesce(most::text, 'NULL'));
  end if;
  -- A dead worker's jobs will start again, unless they are held. Even then a worker must put them back.
  select count(*) filter (where case when conveyor.is_silent(worker_id) then not exists (
           select from conveyor.pauses_holding(queue, name, first.group_name) offset 0) else true end), count(*) > 0
  into active, has_active
  from (select name, group_name, worker_id from conveyor.jobs where state = 'active' and queue_name = queue limit most) first;

  room := least(most - active, conveyor.headroom(queue, '__all__', '__all__'));
  if room > 0 then
    with offered as materialized (
      select * from conveyor.offers(queue, room, has_group_gates)
    ), lanes as materialized (
      select its_name, its_group, has_gates,
             least(count(*), case when has_gates then conveyor.headroom(queue, its_name, its_group) end) as jobs
      from (select distinct *, has_group_gates and its_group is not null as has_gates from offered where job_id is not null) jobs
      group by its_name, its_group, has_gates
    ), shares as (  -- A group's room goes to one name after another.
      select its_name, greatest(0, least(jobs, case when has_gates then conveyor.headroom(queue, '__all__', its_group)
               + jobs - sum(jobs) over (partition by its_group order by its_name) end)) as jobs
      from lanes)
    select least(room, coalesce(sum(jobs), 0)), exists (select from offered where job_id is null) into startable, has_given_up
    from (select least(sum(jobs), conveyor.headroom(queue, its_name, '__all__')) as jobs from shares group by its_name) names;
  end if;

  if active + coalesce(startable, 0) > 0 then
    return active + coalesce(startable, 0);
  end if;
  return (has_active or has_given_up is true or conveyor.has_jobs_to_judge(queue) or conveyor.is_expiry_awaited(queue)
          or conveyor.is_breaker_due(queue))::integer;
end $$;
comment on function conveyor.demand(text,integer) is 'conveyor-pg: anyone may run it';

-- Any part of the target may be '__all__'. A job whose worker is presumed dead does not count.
-- It reads the index jobs_by_state, and no payload.
create function conveyor.running_jobs_of(queue text, job_name text, wanted_group text, observed interval)
returns table (id bigint, queue_name text, name text, worker_id text, started_at timestamptz, group_name text)
language sql stable as $$
  select id, queue_name, name, worker_id, started_at, group_name from conveyor.jobs
  where state = 'active' and (queue = '__all__' or queue_name = queue) and conveyor.name_covers(job_name, queue_name, name)
    and (wanted_group = '__all__' or group_name = wanted_group) is true
    and not conveyor.is_presumed_dead(worker_id, observed)
  order by started_at, id
$$;

-- Release 0.1 calls this one.
create or replace function conveyor.running_jobs(queue text, job_name text, observed interval)
returns table (id bigint, queue_name text, name text, worker_id text, started_at timestamptz)
language sql stable as $$
  select id, queue_name, name, worker_id, started_at from conveyor.running_jobs_of(queue, job_name, '__all__', observed)
$$;

create procedure conveyor.wait_for_jobs(queue text, job_name text, wanted_group text, timeout interval)
language plpgsql as $$
declare
  running text;
begin
  perform conveyor.check_pause_name('queue_name', queue), conveyor.check_pause_name('job_name', job_name);
  loop
    commit;  -- This gives each look a new snapshot, and fails if the caller has not committed its pause.
    select string_agg(format('job %s %s on worker %s', r.id, to_json(r.name), r.worker_id), ', ')
    into running
    from conveyor.running_jobs_of(queue, job_name, wanted_group, clock_timestamp() - statement_timestamp()) r;
    exit when running is null;
    if clock_timestamp() - statement_timestamp() >= timeout then
      raise 'still running after %: %', timeout, left(running, 2000);
    end if;
    perform pg_sleep(0.05);
  end loop;
end $$;

create or replace procedure conveyor.wait_until_idle(
  queue_name text, job_name text default '__all__', timeout interval default null
) language plpgsql as $$
begin
  call conveyor.wait_for_jobs(queue_name, job_name, '__all__', timeout);
end $$;

create procedure conveyor.wait_until_group_idle(
  queue_name text, group_name text, job_name text default '__all__', timeout interval default null
) language plpgsql as $$
begin
  call conveyor.wait_for_jobs(queue_name, job_name, conveyor.check_one_group(group_name), timeout);
end $$;

create function conveyor.describe_making(paused_by text, hold text, expires_at timestamptz, reason text) returns text
language sql stable
  return concat(' by ', to_json(paused_by), ' under hold ', to_json(hold),
                ' until ' || date_trunc('second', expires_at), ': ' || to_json(reason)::text, '.');

create function conveyor.describe_limit(concurrency integer, rate text) returns text language sql stable
  return concat_ws(', and ', concurrency || ' at once', 'a rate of ' || rate);

-- One row for each thing about its group that keeps a job from running, or may slow it.
create function conveyor.explain_group(job_id bigint) returns table (obstacle text, sentence text)
language plpgsql stable set enable_seqscan = off set jit = off as $$
declare
  job record;
  subject text;
begin
  select id, queue_name, name, group_name, ordered into job from conveyor.jobs where id = job_id;
  subject := 'Its group, ' || to_json(job.group_name)::text || ',';
  return query
    select 'paused', case when failed.id is null then concat(
        subject, ' is paused', ' for ' || to_json(nullif(p.job_name, '__all__'))::text,
        case p.queue_name when '__all__' then ' in every queue' end,
        conveyor.describe_making(p.paused_by, p.hold, p.expires_at, p.reason))
      else concat(
        subject, ' is held by a failure', ': ' || to_json(p.reason)::text,
        case when (select superseded_by is null from conveyor.jobs where id = failed.id)
             then '. Retry job ' || failed.id || ' to keep the order. To go on without it, remove it, or resume'
             else '. That job cannot be retried, as it has been superseded or deleted. To go on, resume' end,
        ' the group under hold ',
        to_json(p.hold), '.') end
    from conveyor.group_pauses_covering(job.queue_name, job.name, job.group_name) p,
         conveyor.failed_job_of(p.hold, p.paused_by) failed (id)
    where not exists (
      select from conveyor.canaries c where c.job_id = job.id
        and ((pause_queue, pause_name, pause_group, pause_hold) = (p.queue_name, p.job_name, p.group_name, p.hold)) is true)
    order by p.paused_at;

  return query
    select 'ordered', format('It is ordered, and waits for job %s %s of its group, which is %s.', id, to_json(name), case
      when state = 'active' then 'running'
      when conveyor.is_expired(state, expires_at) then 'about to be cancelled, as it has expired'
      when state = 'waiting-children' then 'waiting for another job'
      when exists (select from conveyor.awaited_steps(head.id) where kind = 'signal') then 'waiting for a signal'
      when state = 'delayed' and run_at > statement_timestamp()
        then 'not due for another ' || date_trunc('second', run_at - statement_timestamp())
      when conveyor.is_held(queue_name, name) or conveyor.is_group_held(queue_name, name, group_name) then 'held by a pause'
      else 'waiting to start' end)
    from conveyor.ordered_head(job.queue_name, job.group_name) head where job.ordered and head.id <> job.id;

  return query
    select 'limit', format('%s has a limit: %s.%s', subject, conveyor.describe_limit(concurrency, rate), case
      when running >= concurrency then format(' It is full, with %s running.', running)
      when concurrency is not null then format(' It has room, with %s running.', running) end)
    from conveyor.limit_of_group(job.queue_name, job.group_name), conveyor.count_running(job.queue_name, job.group_name)
    where concurrency is not null or rate is not null
    union all
    select 'ramp', format('%s is ramping up%s after a pause, now at %s a second.', subject,
                          ' ' || to_json(nullif(job_name, '__all__'))::text, round(per_second::numeric, 1))
    from unnest(array[job.name, '__all__']) wide_name, lateral (
      select * from conveyor.ramp_status
      where (queue_name, group_name, job_name) = (job.queue_name, job.group_name, wide_name) offset 0) ramp;
end $$;

-- How many groups other than this one may have work at a priority or a better one, among the first
-- thousand tickets. It runs as its owner, since tickets are private.
create function conveyor.count_other_groups(
  queue text, own_group text, worst_priority integer, out groups bigint, out has_more boolean
) language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
  most constant integer := 1000;
begin
  select count(distinct group_name) filter (
           where group_name is distinct from own_group and not conveyor.is_held(queue, name)
             and not conveyor.is_group_held(queue, name, group_name)),
         count(*) = most
  into groups, has_more
  from (select group_name, name from conveyor.tickets where queue_name = queue and priority <= worst_priority
        order by priority, turn limit most) first;
  -- The jobs that have no group take turns as one.
  if own_group is not null and exists (
    select from (select name from conveyor.jobs
                 where queue_name = queue and state = 'waiting' and group_name is null and priority <= worst_priority
                 order by priority, id limit most) first
    where not conveyor.is_held(queue, name)) then
    groups := groups + 1;
  end if;
end $$;
comment on function conveyor.count_other_groups(text,text,integer) is 'conveyor-pg: anyone may run it';

-- How many of its own group's waiting jobs come before a job, up to a bound. It steps over held names.
create function conveyor.count_ahead_in_group(queue text, wanted text, job_priority integer, job_id bigint, most integer)
returns bigint language sql stable set enable_seqscan = off set enable_sort = off set jit = off as $$
  with recursive lanes (name) as (
    select ''::text collate "C"
    union all
    select (select lane from conveyor.grouped_jobs
            where (queue_name, stage, group_name) = (queue, 'waiting', wanted) and lane > lanes.name order by lane limit 1)
    from lanes where name is not null)
  select count(*) from (
    select from lanes, lateral (
      select from conveyor.grouped_jobs
      where (queue_name, stage, group_name, lane) = (queue, 'waiting', wanted, lanes.name)
        and (rank, id) < (job_priority, job_id)
      order by rank, id limit most) of_name
    where lanes.name <> '' and not conveyor.is_held(queue, lanes.name) and not conveyor.is_group_held(queue, lanes.name, wanted)
    limit most) counted
$$;

create function conveyor.explain_turn(job_id bigint, workers text[], slots bigint)
returns table (obstacle text, sentence text) language plpgsql stable as $$
declare
  most constant integer := 10000;
  job record;
  takers record;
  busy record;
  others record;
  ahead integer;
begin
  select id, queue_name, name, priority, group_name, ordered, expires_at into job from conveyor.jobs where id = job_id;
  select bool_and(is_lifo) and not job.ordered as are_lifo, bool_or(batches is not null) as have_batches, min(size) as size,
         case when count(ends_at) = count(*) and not job.ordered then nullif(min(ends_at), 'infinity') end as gathers_until
  into takers
  from conveyor.served_queues, conveyor.batch_rule(batches, job.name),
       conveyor.gathers_until(job.queue_name, batches, job.name, job.group_name) ends_at
  where queue_name = job.queue_name and worker_id = any (workers);
  if takers.gathers_until is not null then
    return query select 'batch', format(
      'It is waiting for a batch of %s to fill, for at most another %s.%s', takers.size,
      date_trunc('second', takers.gathers_until - statement_timestamp()),
      case when job.expires_at <= takers.gathers_until then ' It will expire before then.' end);
    return;
  end if;

  select coalesce(sum(jobs), 0) as jobs, sum(jobs) filter (where served <> job.queue_name) as elsewhere into busy
  from (select distinct queue_name from conveyor.served_queues where worker_id = any (workers)) queues (served), lateral (
    select count(*) from conveyor.jobs where state = 'active' and queue_name = served and worker_id in (select unnest(workers))
  ) counted (jobs);
  select * into others from conveyor.count_other_groups(job.queue_name, job.group_name, job.priority);
  if job.group_name is null then
    -- By name, and up to a bound, so that a held backlog is neither counted nor walked.
    select count(*) into ahead from (
      select from unnest(conveyor.runnable_heads(job.queue_name, null, '{}')) head, lateral (
        select from conveyor.jobs a
        where a.queue_name = job.queue_name and a.state = 'waiting'
          and (a.name, num_nonnulls(a.group_name), a.priority, a.id) >= (head.name, 0, head.priority, head.id)
          and (a.name, num_nonnulls(a.group_name), a.priority, a.id) < (head.name, 0, job.priority, job.id)
        order by a.name, num_nonnulls(a.group_name), a.priority, a.id limit most) of_name
      limit most) counted;
  else
    ahead := conveyor.count_ahead_in_group(job.queue_name, job.group_name, job.priority, job.id, most);
  end if;
  return query select 'waiting-its-turn', concat(
    'It is waiting its turn: ',
    case when takers.are_lifo then 'newer jobs go first' else concat(ahead, case ahead when most then ' or more' end, ' ahead of it') end,
    case when job.group_name is not null then ' in its group' when others.groups > 0 and not takers.are_lifo then ' with no group' end,
    case when others.groups > 0 then concat(
      ', ', others.groups, case when others.has_more then ' or more' end,
      case when others.groups = 1 and not others.has_more then ' other group' else ' other groups' end, ' taking turns') end,
    format(case when takers.have_batches then ', and %s jobs running in %s slots' else ', and %s of %s slots busy' end, busy.jobs, slots),
    case when busy.elsewhere > 0 then format(' (%s for other queues)', busy.elsewhere) end, '.');
end $$;

-- Follows a parent's failure down to the job where it began. Only a role that may read errors is told
-- what they say.
create function conveyor.explain_child_failure(parent bigint) returns text language plpgsql stable as $$
declare
  cause record;
  below bigint := conveyor.child_to_blame(parent);
  said text;
begin
  if below is null then
    return 'It failed for a child, which has since been retried or removed.';
  end if;
  while below is not null loop
    select id, name, state, parent_id, failure_cause into cause from conveyor.jobs where id = below;
    below := case when cause.failure_cause = 'child' then conveyor.child_to_blame(cause.id) end;
  end loop;
  if cause.state = 'failed' and has_column_privilege(format('%I.jobs', 'conveyor'), 'errors', 'select') then
    select ': ' || to_json((errors -> -1 ->> 'type') || coalesce(': ' || left(errors -> -1 ->> 'message', 500), ''))::text
    into said from conveyor.jobs where id = cause.id;
  end if;
  return format('It failed because its %s, job %s %s, %s%s.',
                case cause.parent_id when parent then 'child' else 'descendant' end, cause.id, to_json(cause.name),
                case when cause.state = 'failed' then 'failed' when cause.failure_cause = 'expiry' then 'expired'
                     else 'was cancelled' end, said);
end $$;

-- Only a role that may read keys can look up which job it is.
create function conveyor.explain_key_wait(job_id bigint) returns text language plpgsql stable as $$
declare
  ahead bigint;
begin
  if has_table_privilege(format('%I.jobs', 'conveyor'), 'select') then
    select conveyor.job_ahead(j) into ahead from conveyor.jobs j where id = job_id;
  end if;
  return format('It is waiting for %s, which has the same dedup_key, to finish.', coalesce('job ' || ahead, 'another job'));
end $$;

-- One row for each thing that keeps a job from running; a job that is running or finished gets
-- one row with no obstacle.
create or replace function conveyor.explain_job(job_id bigint) returns table (obstacle text, sentence text)
language plpgsql stable set enable_seqscan = off set jit = off as $$
declare
  job record;
  able record;
  is_blocked boolean;
  is_suspended boolean;
begin
  select id, queue_name, name, state, attempt, worker_id, run_at, failure_cause, superseded_by,
         is_key_shared, group_name, expires_at, min_revision into job
  from conveyor.jobs where id = job_id;
  if not found then
    raise no_data_found using message = format(
      'there is no job %s; a finished job may have been pruned', job_id);
  elsif conveyor.is_expired(job.state, job.expires_at) then
    return query select 'expired', format(
      'It expired at %s, so it will not start. A worker of this queue will cancel it.', date_trunc('second', job.expires_at));
    return;
  elsif job.state = 'waiting-children' and job.is_key_shared then
    return query select 'same-key', conveyor.explain_key_wait(job.id);
    return;
  elsif job.state not in ('waiting', 'delayed') then
    return query select case job.state when 'waiting-children' then 'children' end, case
      when job.state = 'waiting-children' then format('It is waiting for %s of its children%s.', (
        select count(*) from conveyor.jobs where parent_id = job.id and finished_at is null), (
        select ', in the step ' || to_json(min(w.name))::text from conveyor.awaited_steps(job.id) w where kind = 'children'))
      when job.state = 'failed' and job.failure_cause = 'child' then conveyor.explain_child_failure(job.id)
      when job.state in ('failed', 'cancelled') and job.superseded_by is not null
        then format('It is %s, and job %s has superseded it with newer data.', job.state, job.superseded_by)
      when job.failure_cause = 'expiry' then format('It is cancelled, as it expired at %s.', date_trunc('second', job.expires_at))
      when job.state <> 'active' then format('It is %s.', job.state)
      when exists (select from conveyor.workers where id = job.worker_id)
        then format('It is running on worker %s.', job.worker_id)
      else format('It was claimed by worker %s, which has gone silent. '
                  'A live worker of this queue will put it back.', job.worker_id) end;
    return query select * from conveyor.explain_waits(job.id);
    return;
  end if;

  return query
    select 'paused', concat(
      'It is held by the pause of ', conveyor.describe_target(p.queue_name, p.job_name),
      ', made', conveyor.describe_making(p.paused_by, p.hold, p.expires_at, p.reason))
    from conveyor.pauses_covering(job.queue_name, job.name) p
    where not exists (select from conveyor.canaries c where c.job_id = job.id
                      and (pause_queue, pause_name, pause_group, pause_hold) = (p.queue_name, p.job_name, '__all__', p.hold))
    order by p.paused_at;
  is_blocked := found;
  if job.group_name is not null then
    for obstacle, sentence in select * from conveyor.explain_group(job.id) loop
      is_blocked := is_blocked or obstacle in ('paused', 'ordered');
      return next;
    end loop;
  end if;

  return query
    select 'breaker', 'Its breaker is ' || case state
      when 'testing' then format('trying job %s as a canary.', canary_id)
      else format('open, and will try a canary in %s.',
                  date_trunc('second', greatest(retry_at - statement_timestamp(), '0'))) end
    from (select state, canary_id, retry_at from conveyor.breaker_status
          where (queue_name, job_name) = (job.queue_name, job.name) and state <> 'closed'
          union all
          select state, canary_id, retry_at from conveyor.group_breaker_status
          where (queue_name, job_name, group_name) = (job.queue_name, job.name, job.group_name)) breakers;
  return query
    select 'limit', format('There is a limit on %s: %s.', conveyor.describe_target(queue_name, job_name),
                           conveyor.describe_limit(concurrency, rate))
    from conveyor.limits_covering(job.queue_name, job.name)
    union all
    select 'ramp', format('After a pause, %s is ramping up, now at %s a second.',
                          conveyor.describe_target(queue_name, job_name), round(per_second::numeric, 1))
    from conveyor.covering_targets(job.queue_name, job.name), lateral (
      select * from conveyor.ramp_status
      where (queue_name, group_name, job_name) = (wide_queue, '__all__', wide_name) offset 0) ramp;

  return query select * from conveyor.explain_waits(job.id);
  is_suspended := found;
  return query
    select null::text, format('It will expire at %s, if it is still waiting then.', date_trunc('second', job.expires_at))
    where is_suspended and job.expires_at <= job.run_at;
  return query
    select 'not-due', concat(
      'It is not due for another ', date_trunc('second', job.run_at - statement_timestamp()),
      ', as attempt ' || nullif(job.attempt, 0) || ' failed', '.',
      case when job.expires_at <= job.run_at then ' It will expire before then.' end)
    where job.state = 'delayed' and job.run_at > statement_timestamp() and not is_suspended;
  is_blocked := is_blocked or is_suspended or found;

  -- A worker of release 0.1 takes no job that has a group, expires or has steps.
  select string_agg(id, ', ') filter (where is_able) as ids, string_agg(id, ', ') filter (where not is_able) as outdated,
         array_agg(id) filter (where is_able and not paused) as unpaused,
         sum(concurrency) filter (where is_able and not paused) as slots into able
  from (select worker_id, job.group_name is null and job.min_revision is null or revision > 1 as is_able
        from conveyor.served_queues
        where queue_name = job.queue_name and (job_names is null or job.name = any (job_names))) takers,
       lateral (select id, paused, concurrency from conveyor.workers where id = worker_id offset 0) w;
  if able.ids is null then
    return query select 'no-worker', case when able.outdated is null
      then format('No live worker of this queue takes %s.', to_json(job.name))
      else format('Every worker that takes %s is of release 0.1, which takes no job that %s. Upgrade %s.',
                  to_json(job.name),
                  case when job.group_name is not null then 'has a group' when job.expires_at is not null then 'expires'
                       else 'has had steps or an expiry' end, able.outdated) end;
  elsif able.slots is null then
    return query select 'workers-paused', format('Every worker that takes it is paused: %s.', able.ids);
  elsif not is_blocked then
    return query select * from conveyor.explain_turn(job.id, able.unpaused, able.slots);
  end if;
end $$;

create or replace function conveyor.explain(job_id bigint) returns text language sql stable as $$
  select (select format('Job %s is %s.', id, conveyor.describe_target(queue_name, name))
          from conveyor.jobs where id = job_id) || string_agg(E'\n' || sentence, '') || coalesce((
    select format(E'\nIt has stored the results of %s of its steps, most recently %s.', finished, to_json(latest))
    from conveyor.count_steps(job_id) where finished > 0), '')
  from conveyor.explain_job(job_id)
$$;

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

-- Rights that nobody chose to give: they come from default privileges, or from a restore without ACLs.
create function conveyor.unwanted_grants() returns table (grantee text, kind text, name text, object text)
language sql stable set search_path = pg_catalog, pg_temp as $$
  with ours as (select oid from pg_namespace where nspname = 'conveyor'),
  found (grantee, kind, name, object) as (
    select given.grantee, 'function', p.oid::regproc::text, p.oid::regprocedure::text
    from pg_proc p, aclexplode(coalesce(proacl, acldefault('f', proowner))) given
    where pronamespace = (table ours) and obj_description(p.oid, 'pg_proc') = 'conveyor-pg: private'
      and given.grantee <> proowner
      and (given.grantee = 0 or exists (
        select from pg_default_acl, aclexplode(defaclacl) by_default
        where (defaclrole, defaclobjtype, by_default.grantee) = (proowner, 'f', given.grantee)
          and defaclnamespace in (0, pronamespace)
          -- A role that may add jobs or pauses has a part, and needs some of these.
          and not (has_schema_privilege(given.grantee, pronamespace, 'usage')
                   and (has_table_privilege(given.grantee, format('%I.jobs', 'conveyor'), 'insert')
                        or has_table_privilege(given.grantee, format('%I.paused_job_names', 'conveyor'), 'insert')))))
    union
    -- The console view is a short name for the table, and must not be a way around its schema.
    select given.grantee, 'table', v.oid::regclass::text, v.oid::regclass::text
    from pg_class v, aclexplode(relacl) given
    where v.relname = 'paused_job_names' and v.relnamespace = to_regnamespace('public')
      and given.grantee <> relowner
      and not has_schema_privilege(case given.grantee when 0 then 'public' else pg_get_userbyid(given.grantee) end,
                                   (table ours), 'usage')
      and exists (
        select from pg_rewrite r join pg_depend d on (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid)
        where r.ev_class = v.oid and d.refobjid = to_regclass(format('%I.paused_job_names', 'conveyor'))))
  select case grantee when 0 then 'PUBLIC' else grantee::regrole::text end, kind, name, object from found
$$;

create function conveyor.revoke_unwanted_grants() returns void language plpgsql as $$
declare
  unwanted record;
  is_propagating constant boolean := current_setting('citus.enable_ddl_propagation', true) = 'on';
begin
  if is_propagating then
    set local citus.enable_ddl_propagation = off;
  end if;
  for unwanted in select * from conveyor.unwanted_grants() loop
    execute format('revoke all on %s %s from %s cascade', unwanted.kind, unwanted.object, unwanted.grantee);
  end loop;
  if is_propagating then
    set local citus.enable_ddl_propagation = on;
  end if;
end $$;

-- Gives a role the least that its part needs. Only the owner of the tables can call it to effect.
create or replace function conveyor.grant_access(grantee text, part text) returns void language plpgsql as $$
declare
  privileges text[];
  privilege text;
  -- Enough to count and explain jobs. Data, results and errors are not among them.
  public_columns constant text := 'id, queue_name, name, state, priority, attempt, max_attempts, '
    'stalls, max_stalls, worker_id, created_at, run_at, started_at, finished_at, parent_id, '
    'failure_cause, superseded_by, is_key_shared, group_name, ordered, skip_failed, expires_at, min_revision';
  producing constant text[] := array[
    'select, insert on conveyor.jobs',
    'select, insert, update, delete on conveyor.schedules, conveyor.watchers',
    'select, insert, update on conveyor.schedule_sets',
    'select on conveyor.steps',
    'execute on function conveyor.signal, conveyor.save_step',
    'execute on function conveyor.add_deduplicated_jobs'];
  -- An application's own table may have the name of our view.
  console_view constant text := (
    select ', public.paused_job_names' from pg_depend d
    join pg_rewrite r on r.oid = d.objid and d.classid = 'pg_rewrite'::regclass
    where r.ev_class = to_regclass('public.paused_job_names')
      and d.refobjid = to_regclass(format('%I.paused_job_names', 'conveyor')) limit 1);
  -- Each Citus node has an install of its own, so a grant must not be sent to the others.
  is_propagating constant boolean := current_setting('citus.enable_ddl_propagation', true) = 'on';
begin
  if is_propagating then
    set local citus.enable_ddl_propagation = off;
  end if;
  if not exists (select from pg_roles where rolname = grantee) then
    raise check_violation using message = format('there is no role %s: create it first', to_json(grantee));
  elsif not has_table_privilege(format('%I.jobs', 'conveyor'), 'select with grant option') then
    raise insufficient_privilege using message = 'only the role that ran the migration can grant access';
  end if;
  privileges := case part
    when 'operator' then array[
      concat('select, insert, update, delete on conveyor.paused_job_names', console_view),
      'select, insert, update, delete on conveyor.paused_groups',
      format('select (%s) on conveyor.jobs', public_columns),
      'select on conveyor.pause_status, conveyor.group_pause_status, conveyor.backlog, conveyor.workers, conveyor.worker_leases',
      'select on conveyor.other_queues, conveyor.served_queues',
      'update (paused) on conveyor.workers',
      'select, insert, update, delete on conveyor.limits, conveyor.group_limits',
      'execute on function conveyor.let_through',
      'execute on function conveyor.start_ramp, conveyor.canary, conveyor.set_breaker, conveyor.clear_breaker']
    when 'producer' then producing
    when 'worker' then producing || array[
      'update, delete on conveyor.jobs',
      'select, insert, update, delete on conveyor.worker_leases, conveyor.chore_turns',
      'select, insert, delete on conveyor.other_queues',
      'select on conveyor.served_queues',
      'select, insert on conveyor.flow_checks, conveyor.breaker_checks',
      'select, update, delete on conveyor.failed_parents',
      'select, insert, update on conveyor.dedup_keys',
      'select, delete on conveyor.worker_pauses',
      'select on conveyor.tickets, conveyor.group_checks',
      'insert, update, delete on conveyor.job_statistics, conveyor.statistics_marks',
      'insert, delete on conveyor.uncounted_jobs',
      'execute on function conveyor.take_turns, conveyor.release_groups, conveyor.run_group_checks, conveyor.sweep_groups',
      'execute on function conveyor.end_waits, conveyor.forget_steps',
      'execute on function conveyor.claim_batches, conveyor.exchange_steps',
      'select on conveyor.paused_job_names, conveyor.ramps, conveyor.breakers, conveyor.breaker_failures',
      'execute on function conveyor.admit_jobs, conveyor.count_failures, conveyor.tend_breakers, '
        'conveyor.pause_from_handler, conveyor.prune_history, conveyor.sweep_expiries']
  end;
  if privileges is null then
    raise check_violation using message = format(
      '%s is not a part: choose operator, producer or worker', to_json(part));
  end if;
  perform conveyor.revoke_unwanted_grants();
  -- Everyone may run our other routines, unless default privileges have taken that away.
  privileges := privileges || array(
    select 'execute on routine ' || oid::regprocedure from pg_proc
    where pronamespace = to_regnamespace(format('%I', 'conveyor'))
      and proowner = (select relowner from pg_class where oid = to_regclass(format('%I.jobs', 'conveyor')))
      and (not prosecdef or obj_description(oid, 'pg_proc') = 'conveyor-pg: anyone may run it')
      and not has_function_privilege('public', oid, 'execute'));
  foreach privilege in array privileges || array[
    'usage on schema conveyor',
    'select on conveyor.conveyor_pg_version, conveyor.active_pauses, conveyor.pause_history',
    'select on conveyor.grouped_jobs, conveyor.paused_groups, conveyor.group_limits, conveyor.job_aliases',
    'select on conveyor.limits, conveyor.ramp_status, conveyor.breaker_status, conveyor.canaries, conveyor.spent_canaries',
    'select on conveyor.job_times, conveyor.job_statistics, conveyor.statistics_marks, conveyor.uncounted_jobs',
    'select on conveyor.group_breaker_status, conveyor.expiries']
  loop
    execute format('grant %s to %I', privilege, grantee);
  end loop;
  if is_propagating then
    set local citus.enable_ddl_propagation = on;
  end if;
end $$;

do $console$ begin if current_setting('conveyor_pg.has_console_view')::boolean then
create or replace view public.paused_job_names with (security_invoker) as select * from conveyor.paused_job_names;
end if; end $console$;
