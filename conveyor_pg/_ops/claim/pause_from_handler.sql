select conveyor.pause_from_handler(
  %(worker)s, %(id)s, %(claim)s, make_interval(secs => %(seconds)s), %(reason)s)
