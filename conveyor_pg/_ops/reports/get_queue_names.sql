select conveyor.known_queues() collate "C"
union select queue_name from conveyor.active_pauses where queue_name <> '__all__'
order by 1
