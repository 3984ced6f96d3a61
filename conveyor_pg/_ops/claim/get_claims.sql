-- What the database believes that one worker is running. It reads the index jobs_by_state.
select id, claim, cancel_requested is true from conveyor.jobs
where state = 'active' and queue_name = %(queue)s and worker_id = %(worker)s
