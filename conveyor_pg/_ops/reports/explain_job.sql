select queue_name, name, group_name, state, conveyor.explain(id),
       array(select obstacle from conveyor.explain_job(id) where obstacle is not null)
from conveyor.jobs where id = %(id)s
