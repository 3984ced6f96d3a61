select conveyor.join_watch(%(kind)s, %(is_new)s)
