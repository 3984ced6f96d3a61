-- Removes expired pauses. Also returns the newest history id, and the seconds until the next expiry.
select conveyor.remove_expired_pauses(),
       (select coalesce(max(id), 0) from conveyor.pause_history),
       (select date_part('epoch', min(expires_at) - clock_timestamp()) from conveyor.active_pauses)
