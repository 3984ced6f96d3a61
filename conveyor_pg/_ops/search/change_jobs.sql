select reached, matching, running, disowned
from conveyor.change_jobs(%(action)s, %(ids)s::text::bigint[], %(filter)s::text::jsonb, %(dry_run)s)
