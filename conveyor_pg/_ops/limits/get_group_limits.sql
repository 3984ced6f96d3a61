select queue_name, nullif(group_name, '__all__'), concurrency, rate from conveyor.group_limits
where queue_name = %(queue)s order by 2 nulls first
