select lowest, highest, ids from conveyor.find_candidates(
  %(filter)s::text::jsonb, %(after)s::bigint, %(through)s::bigint, %(step)s::integer, %(effort)s::integer, %(most)s::integer)
