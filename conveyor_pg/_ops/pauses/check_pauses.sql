-- Removes expired pauses. Also returns the newest history id, and the seconds until the next expiry.
select conveyor.remove_expired_pauses(),
       coalesce((select id from conveyor.latest_history('__all__', '__all__', 1)), 0),
       date_part('epoch', conveyor.next_pause_expiry() - clock_timestamp())
