"""What arrives by LISTEN and NOTIFY: wake-ups for workers, pause events and job events."""
