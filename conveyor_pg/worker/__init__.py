"""Workers. Read them in this order:

workers, lifecycle   `Worker` and `AsyncWorker`, and how they start and close
engine               builds the parts below for one run of a worker
fetcher              the loop: record what has finished, claim for the free slots, rest
slots, pacing        how many jobs to claim, and when to ask again
runner, executors/   from a claim to a call of its handler
child                the program of a process that runs handlers
outcomes, completer  from a handler's return to the database
reconciler           finds claims that were lost or cancelled
heartbeat            keeps the worker's lease alive
maintenance/         rescue, retention, schedules and breakers
supervisor/          the processes and probes of `conveyor-pg worker`
"""
