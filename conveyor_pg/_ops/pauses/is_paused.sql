select conveyor.is_held(%(queue)s, %(name)s) or conveyor.is_group_held(%(queue)s, %(name)s, %(group)s)
