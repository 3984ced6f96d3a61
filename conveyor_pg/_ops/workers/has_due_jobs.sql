-- Whether a delayed job is due, and a fetch could promote it.
select exists (select from (
  select from conveyor.jobs
  where queue_name = %(queue)s and state = 'delayed' and run_at <= statement_timestamp()
  order by run_at limit 1 for no key update skip locked) due)
