insert into conveyor.limits (queue_name, job_name, concurrency, rate)
select %(queue)s, %(name)s, %(concurrency)s::integer, %(rate)s from conveyor.act_as(%(actor)s, %(reason)s)
on conflict (queue_name, job_name) do update set concurrency = excluded.concurrency, rate = excluded.rate
returning queue_name, job_name, concurrency, rate
