"""What `conveyor-pg worker` runs around workers: their processes, and their health."""
