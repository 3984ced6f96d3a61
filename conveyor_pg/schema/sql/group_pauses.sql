-- Pauses of one group.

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
comment on table conveyor.paused_groups is 'conveyor-pg: INSERT to pause a group, DELETE to resume it';

-- The pauses of its group that hold a job. It is one probe, as a group has few pauses.
create function conveyor.group_pauses_covering(queue text, name text, wanted text) returns setof conveyor.paused_groups
language sql stable as $$
  select * from conveyor.paused_groups
  where group_name = wanted and (queue_name in (queue, '__all__') and job_name in (name, '__all__')
                                 and (expires_at is null or expires_at > statement_timestamp())) is true
$$;
