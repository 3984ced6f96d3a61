-- What did not travel in the claim's reply. It takes no lock.
select id, data::text, errors::text, progress::text, on_child_failure is not null
from conveyor.jobs where id = any (%(ids)s::bigint[])
