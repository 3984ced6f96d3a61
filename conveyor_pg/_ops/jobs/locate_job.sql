select state, parent_id, conveyor.is_needed_by(parent_id) from conveyor.jobs
where id = %(id)s and (queue_name = %(queue)s) is true
