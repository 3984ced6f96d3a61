-- The reverse of all that is written by hand. It runs after the routines, views and triggers of
-- 0002 are dropped, and before those of 0001 are created.

drop table conveyor.tickets, conveyor.group_checks, conveyor.ungrouped_turns;
drop type conveyor.group_rules;
drop table conveyor.paused_groups;
drop table conveyor.group_limits;
delete from conveyor.ramps where group_name <> '__all__';
delete from conveyor.buckets where group_name <> '__all__';
delete from conveyor.canaries where pause_group <> '__all__';
delete from conveyor.pause_history where group_name is not null;
alter table conveyor.ramps drop column group_name, add primary key (queue_name, job_name);
alter table conveyor.buckets drop column group_name, add primary key (queue_name, job_name);
-- The new indexes of these two tables go with the columns.
alter table conveyor.canaries drop column pause_group, drop column group_name;
alter table conveyor.pause_history drop column group_name;

drop index conveyor.jobs_ungrouped, conveyor.jobs_by_name, conveyor.jobs_by_group;
create index jobs_waiting on conveyor.jobs (queue_name, priority, id) where state = 'waiting';
create index jobs_waiting_by_name on conveyor.jobs (queue_name, name, priority, id) where state = 'waiting';
drop index conveyor.jobs_due_by_name;
drop index conveyor.worker_leases_by_queue;

alter table conveyor.flow_checks replica identity default;
alter table conveyor.breaker_failures replica identity default;

-- 0.1 starts a job that waits for its key as soon as it checks it.
insert into conveyor.flow_checks (parent_id)
select id from conveyor.jobs where state = 'waiting-children' and is_key_shared;
-- 0.1 knows a key's job by this row alone, which may name another name's finished job, or be gone with it.
insert into conveyor.dedup_keys (queue_name, key, job_id)
select distinct on (queue_name, dedup_key) queue_name, dedup_key, id from conveyor.jobs
where dedup_key is not null and (finished_at is null or dedup_until > statement_timestamp())
order by queue_name, dedup_key, finished_at is null desc, id desc
on conflict (queue_name, key) do update set job_id = excluded.job_id;
delete from conveyor.dedup_keys k using conveyor.jobs j where j.id = k.job_id and k.key <> j.dedup_key collate "C";
drop index conveyor.jobs_by_key, conveyor.jobs_by_key_across_groups;
drop table conveyor.failed_parents, conveyor.expiries;
alter table conveyor.flow_checks drop column queue_name, drop column dedup_key, drop column job_name, drop column group_name;

drop table conveyor.throttled_names, conveyor.limit_waiters;
drop type conveyor.claimant, conveyor.candidate;
alter type conveyor.head drop attribute room;
alter type conveyor.gate drop attribute group_name, drop attribute capacity, drop attribute counted_at;

drop table conveyor.steps, conveyor.spent_canaries;
drop type conveyor.step_request;

drop table conveyor.statistics_marks, conveyor.job_statistics, conveyor.uncounted_jobs;
drop type conveyor.sampled_job, conveyor.crowd;

drop table conveyor.other_queues, conveyor.chore_turns;
alter table conveyor.worker_leases drop column revision, drop column job_options, drop column batches, drop column is_lifo;

alter table conveyor.jobs
  drop column failure_cause,
  drop column min_revision,
  drop column has_default_attempts,
  drop column has_default_stalls,
  drop column dedup_scope,
  drop column superseded_by,
  drop column is_key_shared,
  drop column group_name,
  drop column ordered,
  drop column skip_failed,
  drop column expires_at,
  drop column has_steps,
  drop column quiet_toggle,
  alter max_attempts set default 10,
  alter max_stalls set default 3;

drop table conveyor.job_aliases, conveyor.schedule_sets;
alter table conveyor.schedules drop column overlap, drop column set_name;

drop table conveyor.breaker_checks;
drop index conveyor.breakers_due, conveyor.breakers_by_canary, conveyor.pauses_by_expiry,
  conveyor.ramps_by_name, conveyor.schedules_next;
create index schedules_due on conveyor.schedules (queue_name, next_run_at);
-- A breaker for each group would trip for the whole name. One that is open for the name stays, to close it.
delete from conveyor.breakers where group_name <> '__all__' or per_group and retry_at is null;
alter table conveyor.breakers drop column cooldowns, drop column per_group, drop column group_name,
  add primary key (queue_name, job_name);
delete from conveyor.breaker_failures where group_name <> '__all__';
alter table conveyor.breaker_failures drop column group_name;
create index breaker_failures_recent on conveyor.breaker_failures (queue_name, job_name, failed_at);
-- 0001 takes a retry_at that has passed for work that is due, even while a canary is out.
update conveyor.breakers set retry_at = null where canary_id is not null;
