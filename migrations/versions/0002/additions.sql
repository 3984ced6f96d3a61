-- Changes that the routines of 0001 can live with: new columns, tables and domains, a new default,
-- a dropped NOT NULL. They commit before the indexes are built. Nothing here may scan the jobs, as
-- a new column with a checked domain or a volatile default would.

alter table conveyor.jobs
  add column failure_cause text,
  add column min_revision smallint;

alter table conveyor.worker_leases add column revision smallint not null default 1;

create type conveyor.claimant as (
  worker   text collate "C",
  queue    text collate "C",
  handled  text[] collate "C",
  held     text[] collate "C",
  revision smallint
);
