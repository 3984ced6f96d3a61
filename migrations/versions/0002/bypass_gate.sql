-- With this lock, every worker is either at the gate (see add_gate.sql) or between two cycles.
-- The gate cannot be dropped yet, since the calls that wait in it would fail as they return.
lock table conveyor.jobs;
alter procedure conveyor.fetch_next_jobs rename to fetch_next_jobs_gate;
alter procedure conveyor.fetch_next_jobs_behind_gate rename to fetch_next_jobs;
