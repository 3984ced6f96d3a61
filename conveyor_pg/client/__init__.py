"""What an application calls: stores, queues and definitions, each with its async twin."""
