-- The workers of one queue whose leases have not lapsed.
select array(select worker_id from conveyor.served_queues where queue_name = %(queue)s and expires_at > statement_timestamp())
