-- Changes that the routines of 0001 can live with: new columns, tables and domains, a new default,
-- a dropped NOT NULL. They commit before the indexes are built. Nothing here may scan the jobs, as
-- a new column with a checked domain or a volatile default would.

alter table conveyor.jobs
  add column failure_cause text,
  add column min_revision smallint,
  add column has_default_attempts boolean,
  add column has_default_stalls boolean,
  add column dedup_scope text,
  add column superseded_by bigint,
  add column is_key_shared boolean;

alter table conveyor.flow_checks add column queue_name text collate "C", add column dedup_key text collate "C";

create table conveyor.failed_parents (
  queue_name text collate "C",
  job_id     bigint,
  primary key (queue_name, job_id)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
comment on table conveyor.failed_parents is 'conveyor-pg: private; failures that no worker has announced yet';

alter table conveyor.worker_leases
  add column revision smallint not null default 1,
  add column job_options jsonb;

-- Under a publication, the server refuses to delete from a table that has no replica identity.
alter table conveyor.flow_checks replica identity full;
alter table conveyor.breaker_failures replica identity full;

create type conveyor.claimant as (
  worker   text collate "C",
  queue    text collate "C",
  handled  text[] collate "C",
  held     text[] collate "C",
  revision smallint,
  skips_last_stalls boolean,
  has_more_held boolean
);

create table conveyor.throttled_names (
  queue_name text collate "C" primary key,
  names      text[] collate "C" not null
) with (fillfactor = 20);
comment on table conveyor.throttled_names is 'conveyor-pg: private; the names whose limits are reached';

create type conveyor.candidate as (priority integer, id bigint, name text collate "C", location tid);

create table conveyor.limit_waiters (
  queue_name text collate "C",
  worker_id  text collate "C",
  jobs       conveyor.candidate[] not null,
  expires_at timestamptz not null,
  primary key (queue_name, worker_id)
) with (fillfactor = 20);
comment on table conveyor.limit_waiters is 'conveyor-pg: private; workers that wait for room under a limit';

alter table conveyor.breakers add column cooldowns smallint;

create table conveyor.breaker_checks (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null,
  due_at     timestamptz not null default statement_timestamp()
);
alter table conveyor.breaker_checks replica identity full;
create index breaker_checks_due on conveyor.breaker_checks (queue_name, due_at);
comment on table conveyor.breaker_checks is 'conveyor-pg: private; breakers that need a look';
