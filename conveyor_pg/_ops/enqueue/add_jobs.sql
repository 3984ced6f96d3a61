-- Text in and text out, so it runs on any driver that a caller lends us.
select conveyor.receipt(conveyor.insert_jobs(%(queue)s, cast(%(chunks)s as text)::jsonb))
