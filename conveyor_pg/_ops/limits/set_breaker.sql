select conveyor.set_breaker(
  %(queue)s, %(name)s, %(failures)s::integer, make_interval(secs => %(within)s), make_interval(secs => %(cooldown)s),
  make_interval(secs => %(ramp)s), %(actor)s, %(per_group)s::boolean)::text
