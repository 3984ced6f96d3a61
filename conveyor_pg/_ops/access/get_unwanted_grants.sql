select grantee, string_agg(name, ', ' order by name) from conveyor.unwanted_grants() group by grantee order by grantee
