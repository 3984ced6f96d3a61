select queue, group_name, waiting, held, delayed, running, failed, paused, concurrency, rate, failed_job_id, total_groups
from unnest(case %(queue)s when '__all__' then array(select conveyor.known_queues()) else array[%(queue)s] end) queue,
     conveyor.get_groups(queue, %(limit)s::integer, %(containing)s)
order by group_name <> %(containing)s, waiting + held + delayed + running desc, failed desc, queue collate "C", group_name collate "C"
