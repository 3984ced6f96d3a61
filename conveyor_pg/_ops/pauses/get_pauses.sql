-- The pauses that overlap a target. Either side may say '__all__'.
select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at, nullif(group_name, '__all__') from (
  select *, '__all__' as group_name from conveyor.pauses_covering(%(queue)s, %(name)s)
  where '__all__' not in (%(queue)s, %(name)s) and %(after)s = ''
  union all
  select *, '__all__' from conveyor.active_pauses
  where '__all__' in (%(queue)s, %(name)s) and %(after)s = ''
    and conveyor.intersects(queue_name, job_name, %(queue)s, %(name)s)
  union all
  select * from conveyor.list_group_pauses(%(queue)s, %(group)s, %(after)s, %(limit)s)
  where %(name)s = '__all__' or conveyor.name_covers(job_name, %(queue)s, %(name)s)) p
order by nullif(group_name, '__all__') collate "C" nulls first, paused_at, queue_name, job_name, hold
