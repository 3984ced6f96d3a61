-- Returns the schema's revision, and whether the connection is direct. A pooler gives its client a
-- made-up pid. Behind one, nothing is set, because a session setting would reach other clients.
-- JIT is turned off, as compiling any of our statements takes longer than running it. We close our own
-- idle connections, and a server that did so too could close one just as a statement left for it.
-- Sequential scans are off, as statistics from when a table was small would go on recommending them.
select max(version_num),
       case when pg_backend_pid() <> %(pid)s then false
            else set_config('jit', 'off', false) || set_config('idle_session_timeout', '0', false)
                 || set_config('enable_seqscan', 'off', false)
                 || set_config('lock_timeout', coalesce(%(lock_timeout)s, current_setting('lock_timeout')), false) <> ''
       end
from conveyor.conveyor_pg_version
