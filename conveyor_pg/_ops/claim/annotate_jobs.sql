-- Handlers' progress and log lines, under the same guard as an outcome. Keeps the last 1,000 lines.
-- Returns the ids that it wrote.
update conveyor.jobs j
set progress = case when note ? 'progress' then note -> 'progress' else progress end,
    logs = case when note -> 'logs' = '[]' then logs
                else jsonb_path_query_array(coalesce(logs, '[]') || (note -> 'logs'), '$[last - 999 to last]') end
from jsonb_array_elements(%(notes)s::jsonb) note, lateral (
  select id from conveyor.jobs
  where id = (note -> 'id')::bigint
    and (state = 'active' and claim = (note -> 'claim')::bigint and worker_id = %(worker)s) is true
  for no key update skip locked) owned
where j.id = owned.id
returning j.id
