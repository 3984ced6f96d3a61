-- Everything that the tour does not touch, in proportion to the setting costs.size. Most of it is in
-- the tour's own queue, where a wrong plan is most likely to wade through it.
create temporary view many as select generate_series(1, current_setting('costs.size')::integer) n;
create temporary view some_of as select generate_series(1, current_setting('costs.size')::integer / 10) n;

insert into conveyor.jobs (queue_name, name, priority, max_attempts, max_stalls)
select 'q', 'held', -1, 10, 3 from many
union all select 'q', 'bulk-' || n / 10, 5, 10, 3 from many
union all select 'other', 'job', 0, 10, 3 from many;

insert into conveyor.jobs (queue_name, name, run_at, expires_at, max_attempts, max_stalls)
select 'q', 'later-' || n / 10, now() + '1 day', now() + '2 days', 10, 3 from many;

insert into conveyor.jobs (queue_name, name, state, finished_at, max_attempts, max_stalls)
select 'q', 'done-' || n / 10, 'completed', now() - interval '2 hours', 10, 3 from many
union all select 'q', 'broken', 'failed', now() - interval '2 hours', 10, 3 from many;

insert into conveyor.steps (job_id, kind, name) select id, 'signal', 'approval' from conveyor.jobs where state = 'delayed';

-- One wide flow, whose finished children are past retention but are kept for their parent.
with parent as (
  insert into conveyor.jobs (queue_name, name, state, on_child_failure, failure_cause, finished_at)
  values ('q', 'wide', 'failed', 'fail', 'child', now()) returning id)
insert into conveyor.jobs (queue_name, name, state, finished_at, parent_id, max_attempts, max_stalls)
select 'q', 'kept', 'completed', now() - interval '3 days', id, 10, 3 from parent, many;

select count(*) from conveyor.add_deduplicated_jobs('other', (
  select jsonb_agg(jsonb_build_object('name', 'keyed', 'data', '[1]'::jsonb, 'dedup_key', 'key-' || n))::text
  from some_of));

-- The tour's own key, in many groups: half of the jobs are delayed, and half have an open window.
select count(*) from conveyor.add_deduplicated_jobs('q', (
  select jsonb_agg(jsonb_build_object('name', 'keyed', 'data', '[1]'::jsonb, 'groups', array['keyed-' || n],
    'dedup_key', 'shared', 'dedup_scope', 'name', 'dedup_window', 86400, 'delay', 86400))::text
  from some_of));
update conveyor.jobs set state = 'completed', finished_at = now() where dedup_key = 'shared' and id % 2 = 0;

insert into conveyor.worker_leases (id, queue_name, host, pid, concurrency, paused_locally, lease)
select 'worker-' || n, 'other', 'host', 1, 1, false, '1 hour' from some_of;
insert into conveyor.jobs (queue_name, name, state, worker_id, claim, started_at, max_attempts, max_stalls)
select 'other', 'job', 'active', 'worker-' || n, 1, now(), 10, 3 from some_of;

insert into conveyor.schedules (queue_name, key, job, every, next_run_at)
select 'q', 'schedule-' || n, '{"name": "later-0", "data": [null]}', '1 day', now() + '1 day' from some_of;

insert into conveyor.paused_job_names (queue_name, job_name, hold)
select 'q', 'held', 'default' union all select 'other', 'job', 'hold-' || n from some_of
union all select 'q', 'later-' || n, 'default' from some_of;
-- Groups that are paused, or are ramping up, and what people and machines have left in the history.
insert into conveyor.paused_groups (queue_name, group_name, paused_by, expires_at)
select queue_name, 'keyed-' || n, paused_by, now() + '1 day'
from some_of, (values ('q', 'breaker'), ('other', 'ann')) whose (queue_name, paused_by);
insert into conveyor.jobs (queue_name, name, group_name, priority, max_attempts, max_stalls)
select 'q', 'grouped', 'waiting-' || n, 9, 10, 3 from many;
insert into conveyor.ramps (queue_name, job_name, duration, group_name)
select 'q', '__all__', '1 day', 'ramping-' || n from many;
insert into conveyor.limits (queue_name, job_name, concurrency) select 'q', 'bulk-' || n, 100 from some_of;
insert into conveyor.group_limits (queue_name, group_name, concurrency) select 'q', 'limited-' || n, 100 from some_of;
select count(conveyor.set_breaker('q', 'bulk-' || n)) from some_of;
select conveyor.set_breaker('q', 'broken', within => '1 day', cooldown => '1 day', per_group => true);
insert into conveyor.paused_groups (queue_name, job_name, group_name, hold) select 'q', 'broken', 'down-' || n, 'breaker' from some_of;
insert into conveyor.breaker_failures (queue_name, job_name, group_name, job_id, error)
select 'q', 'broken', 'down-' || n, n, 'E' from some_of;
delete from conveyor.breaker_checks;  -- as a worker would have by now

-- A queue of tenants. A paused name is first in its line, then a flood, a long ordered line and many small groups.
insert into conveyor.jobs (queue_name, name, group_name, ordered, priority, max_attempts, max_stalls)
select 'tenants', 'held', 'tenant-' || n, false, -(n % 2), 10, 3 from many
union all select 'tenants', 'job', 'flood', false, 0, 10, 3 from some_of
union all select 'tenants', 'job', 'line', true, 0, 10, 3 from some_of
union all select 'tenants', 'job', null, false, 0, 10, 3 from some_of
union all select 'tenants', 'job', 'tenant-' || n, n % 2 = 0, 0, 10, 3 from many;
insert into conveyor.paused_job_names (queue_name, job_name) values ('tenants', 'held');
insert into conveyor.group_limits (queue_name, group_name, concurrency, rate)
select 'tenants', 'tenant-' || n, 5, '1000/s' from some_of;
insert into conveyor.buckets (queue_name, job_name, group_name, tokens, counted_at)
select 'tenants', '__all__', 'tenant-' || n, 1, now() + '1 day' from many;
insert into conveyor.group_checks select 'tenants', 'waits-' || n, now() + '1 day' from many;
commit;  -- so that the new limits leave their checks
delete from conveyor.group_checks where due_at < clock_timestamp();  -- as a worker would have by now
