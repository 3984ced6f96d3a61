select key, cron, tz, every, next_run_at, statement_timestamp() from conveyor.schedules
where queue_name = %(queue)s and next_run_at <= statement_timestamp() order by next_run_at limit 1000
