select name, kind, created_at, finished_at, due_at, has_timed_out, result::text from conveyor.steps
where job_id = %(id)s and (select queue_name = %(queue)s from conveyor.jobs where id = %(id)s)
order by created_at
