-- What the database believes that one worker is running. It reads the index jobs_by_state.
select claimed.* from unnest(%(queues)s::text[]) served, lateral (
  select id, claim, cancel_requested is true from conveyor.jobs
  where state = 'active' and queue_name = served and worker_id = %(worker)s offset 0) claimed
