lock table conveyor.jobs;  -- so that the last call has left the gate
drop procedure conveyor.fetch_next_jobs_gate;
