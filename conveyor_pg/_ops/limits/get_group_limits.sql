select queue_name, nullif(group_name, '__all__'), concurrency, rate from conveyor.group_limits
where %(queue)s = '__all__' or queue_name = %(queue)s
order by group_name <> '__all__', queue_name, group_name limit %(limit)s
