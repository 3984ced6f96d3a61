select conveyor.advance_flows()
