-- Which of the jobs that a worker is running are still its own. It reads the primary key.
select id, claim, cancel_requested is true from conveyor.jobs
where id = any (%(ids)s::bigint[]) and (state = 'active' and worker_id = %(worker)s) is true
