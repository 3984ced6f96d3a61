-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

drop view conveyor.pause_status;

drop view conveyor.backlog;

drop function conveyor.waiting_since(text,text);

drop function conveyor.count_backlog(text);

drop procedure conveyor.fetch_next_jobs(text,text,integer,integer,bigint,bigint[],bigint[],jsonb,jsonb,text);

drop function conveyor.settle_and_claim(text,text,integer,integer,bigint,bigint[],bigint[],jsonb,jsonb);

drop function conveyor.look_ahead(text);

drop function conveyor.claim_jobs(text,text,integer,integer,bigint);

drop function conveyor.pause_from_handler(text,bigint,bigint,interval,text);

drop function conveyor.set_breaker(text,text,integer,interval,interval,interval,text);

drop function conveyor.count_failures(text,text,jsonb);

drop function conveyor.breaker_steps(text);

drop function conveyor.admit_jobs(text,text[],text[],integer,integer,bigint);

drop function conveyor.gates(text,timestamp with time zone);

drop function conveyor.issue_canaries(text,text,integer,conveyor.paused_job_names);

drop function conveyor.start_ramp(text,text,interval);

drop function conveyor.stop_ramps(conveyor.paused_job_names);

drop function conveyor.record(text,text,text,text);

drop function conveyor.lock_next_jobs(text,text[],text[],text[],integer,integer,bigint);

drop function conveyor.first_before(text,integer);

drop function conveyor.lock_by_name(text,conveyor.head[],integer,tid[]);

drop trigger deleted on conveyor.jobs;

drop trigger changed on conveyor.jobs;

drop function conveyor.job_with_key(text,text);

drop function conveyor.jobs_in(text,jsonb);

drop trigger cross_barrier on conveyor.pause_history;

drop trigger defer_barrier on conveyor.pause_history;

drop trigger record_truncate on conveyor.paused_job_names;

drop trigger record on conveyor.paused_job_names;

drop function conveyor.record_pause_end(conveyor.paused_job_names);

drop trigger prepare on conveyor.paused_job_names;

drop function conveyor.try_lock_pause(text,text,text);

drop function conveyor.pause_lock_key(text,text,text);

drop function conveyor.describe_target(text,text);

drop trigger wake_on_insert on conveyor.jobs;

drop trigger delay on conveyor.jobs;
