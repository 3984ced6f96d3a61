-- With this lock, every worker is either at the gate (see open_gate.sql) or between two cycles.
lock table conveyor.jobs;
drop procedure conveyor.fetch_next_jobs;
alter procedure conveyor.fetch_next_jobs_behind_gate rename to fetch_next_jobs;
