-- Each timing that a schedule which has not ended uses, with the first such schedule and their number.
select cron, tz, every, min(array[queue_name::text, key::text]), count(*)
from conveyor.schedules where next_run_at is not null group by 1, 2, 3 order by 4
