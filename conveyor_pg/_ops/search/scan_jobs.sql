select ids, stopped_at from conveyor.scan_jobs(
  %(filter)s::text::jsonb, %(candidates)s::text::bigint[], %(start)s::bigint, %(end)s::bigint, %(wanted)s::integer, %(patience)s::float8)
