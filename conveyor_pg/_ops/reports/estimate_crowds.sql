-- The first column goes back to the server as it is.
select array_agg(crowd)::text,
       jsonb_agg(jsonb_build_array(queue_name, name, state, has_groups)) filter (where group_name is null)
from conveyor.estimate_crowds() crowd
