select conveyor.receipt(conveyor.insert_chunks(%(queue)s, %(chunks)s, false))
