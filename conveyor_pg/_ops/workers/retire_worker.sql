with lease as (delete from conveyor.worker_leases where id = %(worker)s),
     queues as (delete from conveyor.other_queues where worker_id = %(worker)s)
delete from conveyor.worker_pauses where worker_id = %(worker)s
