select conveyor.signal(%(id)s::bigint, %(name)s::text, %(data)s::text::jsonb, %(queue)s::text)
