-- The latest canaries of each of these pauses, by its place among them. A pass is unspent until its job starts.
select place, job_id, case
  when j.state is null then 'gone'
  when j.state in ('completed', 'failed', 'cancelled') then j.state
  when j.state = 'active' then 'running'
  when not is_spent then 'waiting'
  when j.attempt > 0 and j.state <> 'waiting-children' then 'retrying'
  else 'suspended' end
from unnest(%(queues)s::text[], %(names)s::text[], %(holds)s::text[], %(groups)s::text[])
       with ordinality wanted (queue, name, hold, its_group, place),
lateral (
  select job_id, bool_and(is_spent) as is_spent from (
    (select job_id, false from conveyor.canaries
     where (pause_queue, pause_name, pause_hold, pause_group) = (queue, name, hold, its_group) limit 1000)
    union all
    (select job_id, true from conveyor.spent_canaries
     where (pause_queue, pause_name, pause_hold, pause_group) = (queue, name, hold, its_group)
     order by job_id desc limit 1000)) passes (job_id, is_spent)
  group by job_id) pass
left join lateral (select state::text, attempt from conveyor.jobs where id = job_id offset 0) j on true
order by place, job_id
