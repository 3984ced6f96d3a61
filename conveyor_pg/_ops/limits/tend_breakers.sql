select conveyor.tend_breakers(%(queue)s)
