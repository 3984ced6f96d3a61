"""Workers. Read them in this order:

workers, lifecycle   `Worker` and `AsyncWorker`, and how they start and close
engine               builds the parts below for one run of a worker
fetcher              the loop: record what has finished, claim for the free slots, rest
slots, pacing        how many jobs to claim, and when to ask again
source, rotation     each queue, and whose turn it is when there are several
connections          the two connections, which take turns in a backlog
runner, executors/   from a claim to a call of its handler
batches              calls that have many jobs
child                the program of a process that runs handlers
step_writer          stores the steps of many handlers in one commit
outcomes, completer  from a handler's return to the database
reconciler           finds claims that were lost or cancelled
heartbeat            keeps the worker's lease alive
maintenance/         rescue, retention, schedules and breakers
supervisor/          the processes and probes of `conveyor-pg worker`
"""
