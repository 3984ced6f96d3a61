select queue_name, job_name, id, happened_at, action, hold, worker_id, reason, expires_at, actor,
       db_role, still_held, detail, group_name
from (select * from conveyor.latest_history(%(queue)s, %(name)s, %(limit)s, %(last_kind)s) where %(group)s = '__all__'
      union all
      select * from conveyor.latest_group_history(%(queue)s, %(name)s, %(group)s, %(limit)s) where %(group)s <> '__all__') h
order by id desc
