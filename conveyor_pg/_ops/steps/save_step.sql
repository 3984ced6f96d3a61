select true from conveyor.save_step(%(id)s::bigint, %(claim)s::bigint, %(name)s::text, %(result)s::text::json, %(began_in)s::text)
