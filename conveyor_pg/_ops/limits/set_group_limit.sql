select queue_name, nullif(group_name, '__all__'), concurrency, rate
from conveyor.set_group_limit(%(queue)s, %(group)s, %(concurrency)s::integer, %(rate)s, %(actor)s)
