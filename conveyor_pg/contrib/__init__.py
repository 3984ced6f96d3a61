"""Optional integrations. Each needs the extra of its name."""
