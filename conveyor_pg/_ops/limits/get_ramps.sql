-- Every ramp of a name or a queue, and the first 100 of groups.
select queue_name, job_name, duration, started_at, per_second, nullif(group_name, '__all__') from (
  select * from conveyor.ramp_status where %(queue)s in (queue_name, '__all__') and group_name = '__all__'
  union all
  (select * from conveyor.ramp_status where %(queue)s in (queue_name, '__all__') and group_name <> '__all__'
   order by queue_name, group_name limit 100)) r
order by 1, 6 nulls first, 2
