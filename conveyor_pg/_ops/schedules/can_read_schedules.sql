select has_table_privilege(format('%%I.schedules', 'conveyor'), 'select')
