-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

drop function conveyor.set_breaker(text,text,integer,interval,interval,interval,text);
