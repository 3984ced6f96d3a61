-- The first column goes back to the server as it is. The second says which figures each crowd makes inexact.
select array_agg(crowd)::text,
       jsonb_agg(jsonb_build_array(queue_name, name, case state when 'waiting' then array[
         'runnable', 'oldest_runnable_age', case when has_groups then 'held' end, case when behind is not null then 'delayed' end]
         else array[state] end)) filter (where group_name is null)
from conveyor.estimate_crowds() crowd
