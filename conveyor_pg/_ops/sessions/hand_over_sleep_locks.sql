select conveyor.hand_over_sleep_lock(queue)::text from unnest(%(queues)s::text[]) queue
