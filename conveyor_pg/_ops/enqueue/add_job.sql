select conveyor.insert_job(
  %(queue)s, %(name)s, cast(%(data)s as text)::jsonb, cast(%(priority)s as text)::integer,
  cast(%(max_attempts)s as text)::integer, cast(%(meta)s as text)::jsonb, %(group)s, cast(%(ordered)s as text)::boolean)
