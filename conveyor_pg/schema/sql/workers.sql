-- Workers. One lease covers all of a worker's jobs, so a heartbeat writes one row and never
-- touches, or waits for, a job.

create table conveyor.worker_leases (
  id             text collate "C" primary key,
  queue_name     text collate "C" not null,
  job_names      text[] collate "C",  -- null: every name
  host           text not null,
  pid            integer not null,
  concurrency    integer not null,
  paused_locally boolean not null,
  lease          interval not null,
  started_at     timestamptz not null default statement_timestamp(),
  seen_at        timestamptz not null default statement_timestamp(),
  -- The schema revision that the worker's code was written for.
  revision       smallint not null default 1,
  -- For each job name, the options that the worker's definition gives a job that has none of its own.
  job_options    jsonb,
  batches        jsonb,  -- as in the type claimant
  is_lifo        boolean not null default false
) with (fillfactor = 50);
create index worker_leases_by_queue on conveyor.worker_leases (queue_name);
comment on table conveyor.worker_leases is 'conveyor-pg: private; read the view workers';

-- A lease describes its worker's first queue, and these rows describe the rest. They never change.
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

-- One row for each queue of each worker, alive or not.
create view conveyor.served_queues as
  select id as worker_id, queue_name, job_names, revision, paused_locally, seen_at + lease as expires_at, batches, is_lifo
  from conveyor.worker_leases
  union all
  select o.worker_id, o.queue_name, o.job_names, w.revision, w.paused_locally, w.expires_at, o.batches, w.is_lifo
  from conveyor.other_queues o, lateral (
    select revision, paused_locally, seen_at + lease as expires_at, is_lifo from conveyor.worker_leases
    where id = o.worker_id offset 0) w;

-- These are kept apart from the leases, so that a console's open transaction cannot block a heartbeat.
create table conveyor.worker_pauses (
  worker_id text collate "C" primary key,
  paused_by text not null default conveyor.actor()
);
comment on table conveyor.worker_pauses is 'conveyor-pg: private; update the view workers';

-- No index finds one worker's jobs, as every claim would pay for it. So all are counted in one pass.
create view conveyor.workers as
  select w.id, w.queue_name, w.job_names, w.host, w.pid, w.concurrency,
         coalesce(((select jsonb_object_agg(worker_id, jobs) from (
           select worker_id, count(*) as jobs from conveyor.jobs
           where state = 'active' and worker_id is not null group by 1) counted) -> w.id)::bigint, 0) as running,
         w.paused_locally or p.worker_id is not null as paused,
         w.paused_locally, p.paused_by, w.started_at, w.seen_at,
         w.queue_name || array(select queue_name from conveyor.other_queues where worker_id = w.id order by place)
           as queue_names,
         jsonb_build_object(w.queue_name, w.job_names) || coalesce(
           (select jsonb_object_agg(queue_name, job_names) from conveyor.other_queues where worker_id = w.id), '{}')
           as job_names_by_queue
  from conveyor.worker_leases w left join conveyor.worker_pauses p on p.worker_id = w.id
  where w.seen_at + w.lease > statement_timestamp();

-- Carries out UPDATE workers SET paused = ... Its entry in the history is a barrier and a wake-up.
create function conveyor.set_worker_paused() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  if to_jsonb(new) - 'paused' <> to_jsonb(old) - 'paused' or new.paused is null then
    raise check_violation using message = 'only a worker''s "paused" can be set, to true or false';
  elsif new.paused then
    insert into conveyor.worker_pauses (worker_id) values (old.id) on conflict do nothing;
  else
    delete from conveyor.worker_pauses where worker_id = old.id;
  end if;
  if found then
    insert into conveyor.pause_history (action, queue_name, job_name, worker_id, actor, reason)
    values (case when new.paused then 'paused' else 'resumed' end, old.queue_name, '__all__', old.id,
            conveyor.actor(), nullif(current_setting('conveyor_pg.reason', true), ''));
  end if;
  if old.paused_locally and not new.paused then
    raise warning 'worker % was paused by its own process, and only that process can resume it', old.id;
  end if;
  select * into new from conveyor.workers where id = old.id;
  return new;
end $$;

create trigger set_paused instead of update on conveyor.workers
  for each row execute function conveyor.set_worker_paused();

-- After an outage every lease has lapsed, the living workers' too. So a worker is presumed dead
-- only by an observer that has itself been in touch with the database for half of that lease, or
-- for the 15 s that any living worker needs to reconnect.
create function conveyor.is_presumed_dead(worker text, observed interval) returns boolean
language sql stable
  return not exists (
    select from conveyor.worker_leases w
    where w.id = worker and (w.seen_at + w.lease > clock_timestamp() or observed < least(w.lease / 2, '15 s')));

-- Whether a worker's lease has lapsed. Reports go by this alone; a rescue waits to be surer.
create function conveyor.is_silent(worker text) returns boolean language sql stable
  return conveyor.is_presumed_dead(worker, '1 day');

-- Which worker is doing some chores that one can do for all. It only saves repeating them: they are safe
-- to run in many workers at once, and any worker takes over a turn that has not been renewed.
create table conveyor.chore_turns (
  chores    text collate "C" primary key,
  worker_id text collate "C" not null,
  taken_at  timestamptz not null
) with (fillfactor = 50);
comment on table conveyor.chore_turns is 'conveyor-pg: private; which worker does each queue''s periodic chores';
