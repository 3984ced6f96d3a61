-- Changes that must commit together with the new routines, such as a new primary key on a small
-- table or a changed type. They run after the outdated routines, views and triggers are dropped,
-- and before the new ones are created.

alter type conveyor.head add attribute room integer;

-- The trigger default_options takes over from these defaults.
alter table conveyor.jobs alter max_attempts drop default, alter max_stalls drop default;

-- The routines of 0001 looked at every breaker each time, and so left no checks.
insert into conveyor.breaker_checks (queue_name, job_name) select queue_name, job_name from conveyor.breakers;
alter table conveyor.breakers drop constraint breakers_pkey, add primary key (queue_name, job_name, group_name);

alter table conveyor.ramps drop constraint ramps_pkey, add primary key (queue_name, group_name, job_name);
alter table conveyor.buckets drop constraint buckets_pkey, add primary key (queue_name, group_name, job_name);
alter type conveyor.gate
  add attribute group_name text collate "C", add attribute capacity float8, add attribute counted_at timestamptz;
