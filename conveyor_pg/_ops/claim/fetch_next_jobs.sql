call conveyor.fetch_next_jobs(
  %(worker)s, %(queue)s, %(slots)s::integer, %(last_priority)s::integer, %(last_id)s::bigint,
  %(ids)s, %(claims)s, %(results)s, %(returned)s, null, %(skips_last_stalls)s,
  %(runs_groups)s, %(ticket_cursor)s, %(reach)s::bigint)
