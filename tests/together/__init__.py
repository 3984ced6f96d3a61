"""Every pair of features works together, or is refused at once with the reason."""
