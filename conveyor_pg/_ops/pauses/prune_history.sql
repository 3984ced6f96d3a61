select conveyor.prune_history(%(after)s)
