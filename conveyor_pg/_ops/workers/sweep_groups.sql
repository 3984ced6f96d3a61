select ticket_group, gate_group, has_acted from conveyor.sweep_groups(%(queue)s, %(ticket_group)s, %(gate_group)s)
