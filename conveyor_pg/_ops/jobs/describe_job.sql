-- What decides the effect of an action on a job, as in the class Standing.
select conveyor.may_restart(j, true), conveyor.keeps_its_time(j), superseded_by, has_steps is true,
       conveyor.is_needed_by(parent_id), on_child_failure is not null,
       array(select distinct kind from conveyor.awaited_steps(id))
from conveyor.jobs j where id = %(id)s
