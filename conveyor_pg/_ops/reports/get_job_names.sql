select queue, array(select name from conveyor.known_names(queue) name order by name collate "C")
from conveyor.known_queues() queue order by queue collate "C"
