-- Tickets.

create table conveyor.tickets (
  turn       float8 not null default date_part('epoch', clock_timestamp()),
  first_id   bigint not null,  -- The lane's jobs are at this id or after it.
  priority   integer not null,
  ordered    boolean not null,
  queue_name text collate "C" not null,
  group_name text collate "C" not null,
  name       text collate "C" not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_limit = 2000,
        vacuum_index_cleanup = on, vacuum_truncate = off);
create index tickets_in_turn on conveyor.tickets (queue_name, priority, turn);
create index tickets_by_name on conveyor.tickets (queue_name, name, priority, turn);
create index tickets_by_group on conveyor.tickets (group_name, queue_name, priority, turn);
alter table conveyor.tickets replica identity full;
comment on table conveyor.tickets is 'conveyor-pg: private; groups that may have work, in the order of their turns';

create table conveyor.group_checks (
  queue_name text collate "C" not null,
  group_name text collate "C" not null,
  due_at     timestamptz not null default statement_timestamp()
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
create index group_checks_due on conveyor.group_checks (queue_name, due_at);
create index group_checks_by_group on conveyor.group_checks (group_name, queue_name, due_at);
alter table conveyor.group_checks replica identity full;
comment on table conveyor.group_checks is 'conveyor-pg: private; groups whose tickets must be issued afresh';

-- A ticket for each lane among these jobs, which have just become waiting.
create function conveyor.recheck_groups(queue text, wanted text) returns void language plpgsql as $$
begin
  insert into conveyor.group_checks (queue_name, group_name) values (queue, wanted);
  perform conveyor.wake(queue);
end $$;
