-- The workers of one queue whose leases have not lapsed, and when the last of the others did.
select coalesce(array_agg(worker_id) filter (where expires_at > statement_timestamp()), '{}'),
       date_part('epoch', max(expires_at) filter (where expires_at <= statement_timestamp()))
from conveyor.served_queues where queue_name = %(queue)s
