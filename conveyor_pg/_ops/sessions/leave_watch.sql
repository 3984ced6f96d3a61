select conveyor.leave_watch(%(kind)s, %(has_joined)s, %(seat)s::integer, %(calls)s::integer)::text
