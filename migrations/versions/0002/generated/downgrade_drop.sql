-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

drop view conveyor.pause_status;

drop view conveyor.backlog;

drop function conveyor.find_due_work(text);

drop function conveyor.set_breaker(text,text,integer,interval,interval,interval,text);

drop function conveyor.admit_jobs(conveyor.claimant,integer,integer,bigint);

drop function conveyor.is_held_only_by(text,text,text,text,text);

drop view conveyor.ramp_status;

drop function conveyor.lock_next_jobs(conveyor.claimant,text[],integer,integer,bigint);

drop function conveyor.lock_by_name(conveyor.claimant,conveyor.head[],integer,tid[]);

drop function conveyor.may_take(conveyor.claimant,conveyor.jobs);

drop function conveyor.jobs_in(text,jsonb);

drop function conveyor.held_names(text);

drop function conveyor.pauses_covering(text,text);

drop function conveyor.intersects(text,text,text,text);

drop function conveyor.covers(text,text,text,text);

drop function conveyor.sleep_lock_class();

drop function conveyor.canary_lock_key(text);

drop function conveyor.admission_lock_key(text);

drop function conveyor.barrier_lock_key();
