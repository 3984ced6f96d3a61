-- Groups. A group is only a label on jobs, so it needs no creating and costs nothing once it is empty.
-- tickets.sql says which groups may have work, turns.sql chooses whose turn it is, and serving.sql starts
-- their jobs.

create index jobs_by_group on conveyor.jobs (
  queue_name,
  (case when ordered and state not in ('completed', 'failed', 'cancelled') then 'ordered' else state end),
  group_name,
  (case when state = 'waiting' and not ordered then name else '' end),
  (case when not ordered then priority when state = 'active' then 0 else 1 end),
  (+id)) where group_name is not null;

-- That index's keys, by name. A job's `stage` is its state, except that a group's unfinished ordered jobs
-- share one stage, in which the one that is running comes first and the rest follow by id. The waiting
-- jobs of a group are sorted into lanes, one for each name. The plus sign keeps the planner from
-- reading a lane through the primary key.
create view conveyor.grouped_jobs as
  select queue_name,
         case when ordered and state not in ('completed', 'failed', 'cancelled') then 'ordered' else state end as stage,
         group_name,
         case when state = 'waiting' and not ordered then name else '' end as lane,
         case when not ordered then priority when state = 'active' then 0 else 1 end as rank,
         +id as id, ctid as location, name, state, priority, ordered, created_at, run_at, worker_id, expires_at
  from conveyor.jobs where group_name is not null;

-- The one ordered job of a group that is running, or else the next that must.
create function conveyor.ordered_head(queue text, wanted text) returns setof conveyor.grouped_jobs
language sql stable as $$
  select * from conveyor.grouped_jobs where (queue_name, stage, group_name) = (queue, 'ordered', wanted)
  order by lane, rank, id limit 1
$$;

create function conveyor.count_running(queue text, wanted text) returns table (running bigint) language sql stable as $$
  select (select count(*) from conveyor.grouped_jobs where (queue_name, stage, group_name) = (queue, 'active', wanted))
       + (select count(*) from conveyor.ordered_head(queue, wanted) where state = 'active')
$$;
