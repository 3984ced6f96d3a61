-- Pauses of one group. They have a table of their own, so that a claim of plain jobs never reads them,
-- and a statement on paused_job_names never lifts one.

create table conveyor.paused_groups (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null default '__all__',
  hold       text collate "C" not null default 'default',
  reason     text,
  paused_by  text not null default conveyor.actor(),
  paused_at  conveyor.moment not null default statement_timestamp(),
  expires_at conveyor.moment,
  group_name text collate "C" not null,
  primary key (group_name, queue_name, job_name, hold),
  constraint reason_must_be_at_most_4096_bytes check (octet_length(reason) <= 4096),
  constraint paused_by_must_be_at_most_255_bytes check (octet_length(paused_by) <= 255)
);
create index group_pauses_by_expiry on conveyor.paused_groups (expires_at) where expires_at is not null;
-- It is on an array, so that no lookup of one group can take it for the primary key.
create index group_pauses_by_queue on conveyor.paused_groups ((array[queue_name, group_name]));
comment on table conveyor.paused_groups is 'conveyor-pg: INSERT to pause a group, DELETE to resume it';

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
create trigger prepare_change before update on conveyor.paused_groups
  for each row when (not conveyor.is_replicating()) execute function conveyor.prepare_pause();
