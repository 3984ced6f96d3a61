-- The reverse of all that is written by hand. It runs after the routines, views and triggers of
-- 0002 are dropped, and before those of 0001 are created.

drop index conveyor.jobs_due_by_name;

drop type conveyor.claimant;

alter table conveyor.worker_leases drop column revision;

alter table conveyor.jobs
  drop column failure_cause,
  drop column min_revision;
