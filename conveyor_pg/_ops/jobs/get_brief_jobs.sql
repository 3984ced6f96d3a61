select {job_columns} from conveyor.jobs j, conveyor.job_fields(j, true) f where j.id = any (%(ids)s::bigint[])
