select queue, conveyor.take_sleep_lock(queue) from unnest(%(queues)s::text[]) queue
