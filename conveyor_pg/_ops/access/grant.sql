select conveyor.grant_access(%(role)s, %(part)s)::text
