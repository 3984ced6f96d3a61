select nullif(queue, '__all__'), paused, held_by_failure, pauses, limits, ramps from conveyor.count_group_totals()
where %(queue)s = '__all__' or queue in (%(queue)s, '__all__') order by queue collate "C"
