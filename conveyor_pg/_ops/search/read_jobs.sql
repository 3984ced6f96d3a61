-- A job may have changed since the scan found it.
select {job_columns} from conveyor.jobs j, conveyor.job_fields(j, %(brief)s) f
where j.id = any (%(ids)s::text::bigint[]) and conveyor.job_matches(j, %(filter)s::text::jsonb) is true order by j.id
