select queue, group_name, waiting, held, delayed, running, failed, paused, concurrency, rate, failed_job_id, total_groups
from unnest(conveyor.queues_of(%(queue)s)) queue, conveyor.get_groups(queue, %(limit)s::integer, %(containing)s)
order by group_name <> %(containing)s, waiting + held + delayed + running desc, failed desc, queue collate "C", group_name collate "C"
