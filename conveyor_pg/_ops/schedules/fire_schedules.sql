select conveyor.fire_schedules(%(queue)s, %(ticks)s::jsonb)
