select conveyor.let_through(%(queue)s, %(name)s, %(group)s, %(count)s, %(actor)s)
