select conveyor.set_schedules(%(queue)s, %(name)s, %(version)s, %(schedules)s::jsonb)
