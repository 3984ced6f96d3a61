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
  add column is_key_shared boolean,
  add column group_name text collate "C",
  add column ordered boolean not null default false,
  add column skip_failed boolean not null default false,
  add column expires_at timestamptz,
  add column has_steps boolean,
  add column quiet_toggle boolean not null default false;

alter table conveyor.flow_checks add column queue_name text collate "C", add column dedup_key text collate "C",
  add column job_name text collate "C", add column group_name text collate "C";

create table conveyor.failed_parents (
  queue_name text collate "C",
  job_id     bigint,
  primary key (queue_name, job_id)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
comment on table conveyor.failed_parents is 'conveyor-pg: private; failures that no worker has announced yet';

alter table conveyor.worker_leases
  add column revision smallint not null default 1,
  add column job_options jsonb,
  add column batches jsonb,
  add column is_lifo boolean not null default false;

create table conveyor.other_queues (
  worker_id   text collate "C",
  queue_name  text collate "C",
  place       integer not null,
  job_names   text[] collate "C",
  job_options jsonb,
  batches     jsonb,
  primary key (queue_name, worker_id)
);
create index other_queues_by_worker on conveyor.other_queues (worker_id, place);
comment on table conveyor.other_queues is 'conveyor-pg: private; read the view workers';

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
  has_more_held boolean,
  job_options jsonb,
  batches  jsonb,
  is_lifo  boolean,
  is_filling boolean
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

alter table conveyor.breakers add column cooldowns smallint, add column per_group boolean not null default false,
  add column group_name text collate "C" not null default '__all__';
alter table conveyor.breaker_failures add column group_name text collate "C" not null default '__all__';

create table conveyor.breaker_checks (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null,
  due_at     timestamptz not null default statement_timestamp(),
  group_name text collate "C" not null default '__all__'
);
alter table conveyor.breaker_checks replica identity full;
create index breaker_checks_due on conveyor.breaker_checks (queue_name, due_at);
comment on table conveyor.breaker_checks is 'conveyor-pg: private; breakers that need a look';

alter table conveyor.ramps add column group_name text collate "C" default '__all__';
alter table conveyor.buckets add column group_name text collate "C" default '__all__';
alter table conveyor.canaries
  add column pause_group text collate "C" not null default '__all__',
  add column group_name text collate "C";
alter table conveyor.pause_history add column group_name text collate "C";

create table conveyor.tickets (
  turn       float8 not null default date_part('epoch', clock_timestamp()),
  first_id   bigint not null,
  priority   integer not null,
  ordered    boolean not null,
  queue_name text collate "C" not null,
  group_name text collate "C" not null,
  name       text collate "C" not null,
  stride     integer
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_limit = 2000,
        vacuum_index_cleanup = on, vacuum_truncate = off);
create index tickets_in_turn on conveyor.tickets (queue_name, priority, turn);
create index tickets_by_name on conveyor.tickets (queue_name, name, priority, turn);
create index tickets_by_group on conveyor.tickets (hashtextextended(queue_name || group_name, priority), turn);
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
create index group_pauses_by_queue on conveyor.paused_groups ((array[queue_name, group_name]));
comment on table conveyor.paused_groups is 'conveyor-pg: INSERT to pause a group, DELETE to resume it';

create table conveyor.group_limits (
  queue_name  text collate "C",
  group_name  text collate "C" default '__all__',
  concurrency conveyor.allowance,
  rate        text,
  period      float8 generated always as (conveyor.rate_period(rate)) stored,
  per_second  float8 generated always as (split_part(rate, '/', 1)::float8 / conveyor.rate_period(rate)) stored,
  primary key (queue_name, group_name)
);
comment on table conveyor.group_limits is 'conveyor-pg: how many jobs of each group may run at once, and how fast they may start';

create table conveyor.ungrouped_turns (
  queue_name text collate "C" primary key,
  turn       float8 not null
) with (fillfactor = 20);
comment on table conveyor.ungrouped_turns is 'conveyor-pg: private; the place in line of the jobs that have no group';

create type conveyor.group_rules as (has_name_gates boolean, has_limits boolean, has_ramps boolean, has_rivals boolean);

create table conveyor.expiries (
  queue_name text collate "C" not null,
  expires_at conveyor.moment not null,
  job_id     bigint not null,
  may_block  boolean not null
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
create index expiries_due on conveyor.expiries (queue_name, expires_at, job_id);
create index expiries_that_block on conveyor.expiries ((queue_name || ''), expires_at) where may_block;
alter table conveyor.expiries replica identity full;
comment on table conveyor.expiries is 'conveyor-pg: private; when jobs expire';

create table conveyor.job_aliases (
  queue_name text collate "C",
  alias      text collate "C",
  job_name   text collate "C",
  primary key (queue_name, alias, job_name)
);
comment on table conveyor.job_aliases is 'conveyor-pg: the other names whose jobs a pause of job_name holds';

alter table conveyor.schedules add column overlap boolean not null default true, add column set_name text collate "C";

create table conveyor.schedule_sets (
  queue_name text collate "C",
  name       text collate "C",
  version    bigint,
  primary key (queue_name, name)
);
comment on table conveyor.schedule_sets is 'conveyor-pg: private; the highest version that has declared each set of schedules';

create table conveyor.spent_canaries (
  job_id      bigint,
  pause_queue text collate "C",
  pause_name  text collate "C",
  pause_hold  text collate "C",
  pause_group text collate "C",
  primary key (pause_queue, pause_name, pause_hold, pause_group, job_id)
);
comment on table conveyor.spent_canaries is 'conveyor-pg: private; jobs that have passed a pause';

create table conveyor.steps (
  job_id        bigint,
  created_at    timestamptz not null default clock_timestamp(),
  finished_at   timestamptz,
  due_at        timestamptz,
  awaited_by    bigint,
  has_timed_out boolean not null default false,
  kind          text collate "C",
  name          text collate "C",
  result        json,
  child_ids     bigint[],
  primary key (job_id, kind, name)
) with (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off);
comment on table conveyor.steps is 'conveyor-pg: the steps and signals of jobs, until those jobs are deleted';

create type conveyor.step_request as (
  place integer, id bigint, claim bigint, kind text collate "C", name text collate "C", result json, seconds float8,
  writes boolean, loads boolean, pausable boolean
);

create table conveyor.statistics_marks (
  queue_name    text collate "C" primary key,
  counted_until timestamptz not null default '-infinity',
  due_at        timestamptz not null default '-infinity'
) with (fillfactor = 50);
comment on table conveyor.statistics_marks is 'conveyor-pg: private; how far the jobs of each queue have been counted';

create table conveyor.job_statistics (
  queue_name     text collate "C",
  name           text collate "C",
  length         interval,
  start          timestamptz,
  completed      bigint not null,
  failed         bigint not null,
  cancelled      bigint not null,
  sampled        bigint not null,
  waiting_change bigint not null,
  run_times      jsonb,
  waits          jsonb,
  primary key (queue_name, name, length, start)
) with (fillfactor = 80, vacuum_truncate = off);
create index statistics_by_time on conveyor.job_statistics (length, start);
comment on table conveyor.job_statistics is 'conveyor-pg: private; counts and run times by minute and by hour';

create table conveyor.uncounted_jobs (
  queue_name  text collate "C" not null,
  name        text collate "C" not null,
  state       text collate "C" not null,
  due_at      timestamptz,
  started_at  timestamptz,
  finished_at timestamptz not null,
  weight      bigint not null
) with (vacuum_truncate = off);
create index uncounted_by_time on conveyor.uncounted_jobs (queue_name, finished_at);
alter table conveyor.uncounted_jobs replica identity full;
comment on table conveyor.uncounted_jobs is 'conveyor-pg: private; endings that have left jobs before they were counted';

create type conveyor.sampled_job as (
  name text collate "C", state text collate "C", due_at timestamptz, started_at timestamptz, finished_at timestamptz,
  weight bigint
);

create type conveyor.crowd as (
  queue_name text collate "C", name text collate "C", group_name text collate "C", state text collate "C",
  jobs bigint, held bigint, behind bigint, since timestamptz, has_groups boolean
);

create table conveyor.chore_turns (
  chores    text collate "C" primary key,
  worker_id text collate "C" not null,
  taken_at  timestamptz not null
) with (fillfactor = 50);
comment on table conveyor.chore_turns is 'conveyor-pg: private; which worker does each queue''s periodic chores';
