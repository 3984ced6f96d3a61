-- A pooler makes up the pid that it gives a client, and behind one a session setting would reach
-- other clients. JIT would take longer to compile any of our statements than they take to run.
select max(version_num),
       case when pg_backend_pid() <> %(pid)s then false
            else set_config('jit', 'off', false)
                 || set_config('lock_timeout', coalesce(%(lock_timeout)s, current_setting('lock_timeout')), false) <> ''
       end
from conveyor.conveyor_pg_version
