-- The jobs table.
--
-- Checks live in domains, not on the table: a domain is checked when its column is written,
-- while a table's checks would be prepared and run again on every claim.

do $$ begin
  if current_setting('server_version_num')::int < 150000 then
    raise 'conveyor-pg needs PostgreSQL 15 or later, not %', current_setting('server_version');
  end if;
  if current_setting('server_encoding') not in ('UTF8', 'SQL_ASCII') then
    raise 'conveyor-pg needs a UTF8 database, not %', current_setting('server_encoding');
  end if;
  if current_schema() = 'conveyor' and to_regclass('jobs') is not null then
    raise 'our table jobs would hide the one that this role sees now, as our schema comes first '
      'in its search_path: choose another schema with schema= or CONVEYOR_SCHEMA';
  end if;
end $$;

-- Every table has such a comment. An application's autogenerate filter goes by it.
comment on table conveyor.conveyor_pg_version is 'conveyor-pg: the revision of this schema';

-- Every legal name can be paused, so a name may not be anything that a pause refuses.
create domain conveyor.label as text collate "C"
  constraint must_be_1_to_255_bytes check (octet_length(value) between 1 and 255)
  constraint must_have_no_stray_spaces check (value = btrim(value, E' \t\r\n')
    and value not like E'\xc2\xa0%' and value not like E'%\xc2\xa0')  -- no-break spaces
  constraint must_not_resemble_the_all_marker
    check (lower(value) not in ('__all__', '_all_', '__all', 'all__', '__all_', '_all__', '*', '%'));

create domain conveyor.job_state as text collate "C"
  constraint must_be_a_job_state check (value in
    ('active', 'completed', 'waiting', 'delayed', 'failed', 'cancelled', 'waiting-children'));

-- A literal is checked against its domain for every row. This is checked once, when it is planned.
create function conveyor.constant_state(state text) returns conveyor.job_state language sql immutable
  return state;

create domain conveyor.moment as timestamptz
  constraint must_be_in_the_years_1900_to_9000
    check (value between '1900-01-01T00:00Z' and '9000-01-01T00:00Z');

create domain conveyor.allowance as integer
  constraint must_be_1_to_a_billion check (value between 1 and 1000000000);

create domain conveyor.span as interval
  constraint must_be_0_to_100_years check (value between '0' and '36525 days');

-- It travels in the claim's reply, so it must be small, and safe for Python to decode. The
-- Python API gives half of the room to the job and half to middleware.
create domain conveyor.meta as jsonb
  constraint must_be_an_object_of_strings_within_16_kib check (
    jsonb_typeof(value) = 'object' and octet_length(value::text) <= 16384
    and not value @? 'strict $.* ? (@.type() != "string")');

create table conveyor.jobs (
  id           bigint generated always as identity primary key,
  created_at   conveyor.moment not null default statement_timestamp(),
  run_at       conveyor.moment not null default statement_timestamp(),
  started_at   timestamptz,
  finished_at  timestamptz,
  -- Rises with every claim and never falls. With worker_id, it says whose writes count.
  claim        bigint not null default 0,
  priority     integer not null default 0,
  attempt      integer not null default 0,
  max_attempts conveyor.allowance not null,  -- default_options() fills this and max_stalls
  stalls       integer not null default 0,
  max_stalls   conveyor.allowance not null,
  queue_name   conveyor.label not null,
  name         conveyor.label not null,
  state        conveyor.job_state not null default 'waiting',
  worker_id    text collate "C",
  timeout      conveyor.span,  -- null: none
  backoff      conveyor.span,  -- the first retry's delay, which then doubles; null: 1 second
  max_backoff  conveyor.span,  -- null: 1 hour, or backoff if that is longer
  data         jsonb not null default 'null',
  result       jsonb,
  errors       jsonb,
  progress     jsonb,
  logs         jsonb,
  cancel_requested boolean,
  parent_id    bigint,
  on_child_failure text,  -- null unless it is a parent: see flows.sql
  dedup_key    text,
  dedup_until  timestamptz,
  meta         conveyor.meta,
  -- Why a failed job failed: 'error', 'stall' or 'child'. It is 'expiry' for a job that was cancelled
  -- for that. Null otherwise, or if a 0.1 worker's rescue failed it.
  failure_cause text,
  -- Null unless the job uses an option that workers older than this revision cannot honour.
  min_revision smallint,
  -- True if the add did not give that option, so that a worker's definition may.
  has_default_attempts boolean,
  has_default_stalls   boolean,
  dedup_scope   text,    -- 'queue' if its dedup_key spans names, else null
  superseded_by bigint,  -- the debounced job with newer data; this one never starts again
  is_key_shared boolean, -- true if other jobs with its dedup_key may be waiting for it, else null
  -- See groups.sql. A name is checked as it is written, since a domain would cost every other job.
  group_name   text collate "C",
  ordered      boolean not null default false,
  skip_failed  boolean not null default false,
  expires_at   timestamptz,  -- See expiry.sql, which checks it.
  has_steps    boolean,      -- true if it has rows in steps, else null
  quiet_toggle boolean not null default false  -- An update that flips it fires no trigger: see job_triggers.sql.
) with (
  -- Every job leaves dead rows, so vacuum early. Truncating would lock the workers out.
  autovacuum_vacuum_scale_factor = 0.05,
  autovacuum_vacuum_threshold = 10000,
  autovacuum_vacuum_cost_limit = 2000,
  vacuum_index_cleanup = on,
  vacuum_truncate = off
);
comment on table conveyor.jobs is 'conveyor-pg: every job, until retention prunes it';

-- The default compression takes several times as long as everything else that a large payload costs.
do $$ begin
  alter table conveyor.jobs alter data set compression lz4, alter result set compression lz4;
exception when feature_not_supported then
  null;  -- a server built without lz4
end $$;

-- The order of work, for jobs that have no group. Keys that end in the id have no duplicates to look for.
create index jobs_ungrouped on conveyor.jobs (queue_name, priority, id) with (deduplicate_items = off)
  where state = 'waiting' and group_name is null;
-- The same within one name, followed by that name's grouped jobs. It lets a claim step over a paused
-- name in one probe.
create index jobs_by_name on conveyor.jobs (queue_name, name, num_nonnulls(group_name), priority, id)
  with (deduplicate_items = off) where state = 'waiting';
create index jobs_due on conveyor.jobs (queue_name, run_at) where state = 'delayed';
create index jobs_due_by_name on conveyor.jobs (queue_name, name, run_at) where state = 'delayed';
-- Rescue, retention, counts and waiting until idle.
create index jobs_by_state on conveyor.jobs (state, queue_name, name, finished_at)
  where state <> 'waiting';
create index jobs_by_parent on conveyor.jobs (parent_id, state) where parent_id is not null;

create function conveyor.delay_job() returns trigger language plpgsql as $$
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
