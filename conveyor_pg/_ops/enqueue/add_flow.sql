select conveyor.receipt(conveyor.insert_chunks(null, %(chunks)s, true))
