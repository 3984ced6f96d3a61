call conveyor.fetch_from_queues(
  %(worker)s, %(asks)s, %(slots)s::integer, %(ids)s, %(claims)s, %(results)s, %(returned)s, %(skips_last_stalls)s, null)
