select conveyor.clear_breaker(%(queue)s, %(name)s, %(actor)s)
