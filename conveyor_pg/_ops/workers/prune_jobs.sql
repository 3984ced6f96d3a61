select at_name, to_json(at_time) #>> '{}', to_json(cutoff) #>> '{}', names, kept from conveyor.prune_jobs(
  %(queue)s, %(state)s, make_interval(secs => %(seconds)s), %(since)s::timestamptz, '100 ms',
  %(at_name)s, %(at_time)s::timestamptz)
