-- The reverse of all that is written by hand. It runs after the routines, views and triggers of
-- 0002 are dropped, and before those of 0001 are created.

drop index conveyor.jobs_due_by_name;

alter table conveyor.flow_checks replica identity default;
alter table conveyor.breaker_failures replica identity default;

drop table conveyor.throttled_names, conveyor.limit_waiters;
drop type conveyor.claimant, conveyor.candidate;
alter type conveyor.head drop attribute room;

alter table conveyor.worker_leases drop column revision, drop column job_options;

alter table conveyor.jobs
  drop column failure_cause,
  drop column min_revision,
  drop column has_default_attempts,
  drop column has_default_stalls,
  alter max_attempts set default 10,
  alter max_stalls set default 3;
