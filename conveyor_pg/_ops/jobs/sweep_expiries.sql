select expired, has_more from conveyor.sweep_expiries(%(queue)s)
