"""What each statement costs, at two sizes and with three kinds of statistics."""
