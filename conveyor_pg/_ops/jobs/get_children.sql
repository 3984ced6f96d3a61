select {job_columns} from conveyor.jobs j, conveyor.job_fields(j) f where j.parent_id = %(id)s order by j.id
