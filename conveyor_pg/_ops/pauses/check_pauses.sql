-- The listener's pulse: removes expired pauses, and says whether the history has grown.
select conveyor.remove_expired_pauses(),
       (select coalesce(max(id), 0) from conveyor.pause_history),
       (select date_part('epoch', min(expires_at) - clock_timestamp()) from conveyor.active_pauses)
