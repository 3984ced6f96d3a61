"""All of the I/O: connections, pools, and the drivers that run operations."""
