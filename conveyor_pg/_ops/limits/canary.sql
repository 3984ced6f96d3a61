select conveyor.canary(%(queue)s, %(count)s, %(name)s, %(actor)s)
