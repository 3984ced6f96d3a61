-- Whether a worker whose lease has lapsed still has active jobs in this queue.
select exists (
  select from (select distinct worker_id from conveyor.jobs where state = 'active' and queue_name = %(queue)s offset 0) claimed
  where conveyor.is_silent(worker_id))
