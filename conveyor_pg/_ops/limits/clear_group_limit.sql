delete from conveyor.group_limits using conveyor.act_as(%(actor)s, %(reason)s)
where (queue_name, group_name) = (%(queue)s, %(group)s) returning group_name
