-- Pauses. A job is held while any unexpired row covers it; no job row is ever rewritten.
-- Each change to this table is recorded (history.sql), and is a barrier and a wake-up (barrier.sql).
-- The table in group_pauses.sql has the same triggers, and pausing.sql writes to both.

-- Who is acting. It is the name that the client gave, else the database role.
create function conveyor.actor() returns text language sql stable
  return coalesce(nullif(current_setting('conveyor_pg.actor', true), ''),
                  nullif(current_setting('role'), 'none'), session_user);

create table conveyor.paused_job_names (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null default '__all__',
  hold       text collate "C" not null default 'default',
  reason     text,
  paused_by  text not null default conveyor.actor(),
  paused_at  conveyor.moment not null default statement_timestamp(),
  expires_at conveyor.moment,
  primary key (queue_name, job_name, hold),
  constraint reason_must_be_at_most_4096_bytes check (octet_length(reason) <= 4096),
  constraint paused_by_must_be_at_most_255_bytes check (octet_length(paused_by) <= 255)
);
create index pauses_by_expiry on conveyor.paused_job_names (expires_at) where expires_at is not null;
comment on table conveyor.paused_job_names is 'conveyor-pg: INSERT to pause, DELETE to resume';

create view conveyor.active_pauses as
  select * from conveyor.paused_job_names
  where expires_at is null or expires_at > statement_timestamp();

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
create function conveyor.check_pause_name(field text, given text) returns void language plpgsql as $$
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

create function conveyor.prepare_pause() returns trigger language plpgsql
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
create trigger prepare_change before update on conveyor.paused_job_names
  for each row when (not conveyor.is_replicating()) execute function conveyor.prepare_pause();

-- Tells the history's triggers who is acting and why, until the transaction ends.
create function conveyor.act_as(actor text, reason text) returns void language sql as $$
  select set_config('conveyor_pg.actor', coalesce(actor, ''), true),
         set_config('conveyor_pg.reason', coalesce(reason, ''), true)
$$;
