-- The oldest few, for the doctor.
select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at,
       date_trunc('second', statement_timestamp() - paused_at),
       conveyor.count_covered(queue_name, job_name, group_name, false),
       conveyor.count_covered(queue_name, job_name, group_name, true),
       conveyor.failed_job_of(hold, paused_by), group_name, false
from (select * from conveyor.paused_groups
      where paused_at < statement_timestamp() - make_interval(secs => %(seconds)s)
        and (expires_at is null or expires_at > statement_timestamp())
      order by paused_at limit 10) oldest
order by paused_at
