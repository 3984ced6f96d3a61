-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

drop function conveyor.look_ahead(text);

drop function conveyor.set_breaker(text,text,integer,interval,interval,interval,text);

drop function conveyor.admit_jobs(text,text[],text[],integer,integer,bigint);

drop function conveyor.lock_next_jobs(text,text[],text[],text[],integer,integer,bigint);

drop function conveyor.lock_by_name(text,conveyor.head[],integer,tid[]);

drop function conveyor.jobs_in(text,jsonb);
