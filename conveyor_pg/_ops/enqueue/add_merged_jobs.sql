select conveyor.insert_merged_jobs(cast(%(runs)s as text)::jsonb, cast(%(count)s as text)::integer)
