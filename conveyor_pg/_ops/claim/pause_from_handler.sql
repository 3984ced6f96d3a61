-- Returns the ids of the jobs whose pause may end sooner than they asked.
select id from jsonb_to_recordset(%(requests)s::jsonb) r (id bigint, claim bigint, seconds float8, reason text)
where not conveyor.pause_from_handler(%(worker)s, id, claim, make_interval(secs => seconds), reason, %(is_for_group)s)
