-- Handlers' progress and log lines, under the same guard as an outcome. Keeps the last 1,000 lines.
-- Returns the ids that it wrote.
update conveyor.jobs j
set progress = case when given ? 'progress' then given -> 'progress' else progress end,
    logs = case when given -> 'logs' = '[]' then logs
                else jsonb_path_query_array(coalesce(logs, '[]') || (given -> 'logs'), '$[last - 999 to last]') end,
    errors = coalesce(case when dropped > 0 then conveyor.without_first_lines(errors, dropped) end, errors)
from jsonb_array_elements(%(updates)s::jsonb) given, lateral (
  select id, case when errors is not null then conveyor.count_lines(logs) + jsonb_array_length(given -> 'logs') - 1000 end as dropped
  from conveyor.jobs
  where id = (given -> 'id')::bigint
    and (state = 'active' and claim = (given -> 'claim')::bigint and worker_id = %(worker)s) is true
  for no key update skip locked) owned
where j.id = owned.id
returning j.id
