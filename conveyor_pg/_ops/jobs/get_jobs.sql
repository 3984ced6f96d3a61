select {job_columns} from conveyor.jobs j, conveyor.job_fields(j) f
where j.id = any (%(ids)s::bigint[]) and (%(queue)s in (j.queue_name, '__all__')) is true order by j.id
