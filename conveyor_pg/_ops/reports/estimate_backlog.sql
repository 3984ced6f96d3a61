select queue_name, name, paused, runnable, held, delayed, running, failed, oldest_runnable_age,
       abandoned, due_schedules
from conveyor.sum_backlog(%(crowds)s::conveyor.crowd[]) where %(queue)s = '__all__' or queue_name = %(queue)s
order by queue_name collate "C", name collate "C"
