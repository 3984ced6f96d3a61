select conveyor.history_id_at(%(moment)s)
