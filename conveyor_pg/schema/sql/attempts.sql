-- The record of a job's attempts. A failure's entry in `errors` says when its attempt began, on which worker,
-- and how long `logs` was at its end. So `logs` is plain lines, and a job that never fails pays for none of this.

-- Keeps the last 50 errors.
create function conveyor.with_error(errors jsonb, error jsonb) returns jsonb language sql stable
  return case when error is null then errors else jsonb_path_query_array(
    coalesce(errors, '[]') || (error || jsonb_build_object('at', statement_timestamp())),
    '$[last - 49 to last]') end;

create function conveyor.count_lines(logs jsonb) returns integer language sql immutable
  return case jsonb_typeof(logs) when 'array' then jsonb_array_length(logs) else 0 end;

create function conveyor.attempt_record(started_at timestamptz, worker text, logs jsonb) returns jsonb language sql stable
  return jsonb_build_object('started_at', case when isfinite(started_at) then started_at end, 'worker_id', worker,
                            'logs_end', conveyor.count_lines(logs));

-- The errors of a job whose first `dropped` log lines have gone, or null if they need not be written again.
create function conveyor.without_first_lines(errors jsonb, dropped integer) returns jsonb language plpgsql immutable as $$
begin
  if (errors @? 'strict $[*] ? (@.logs_end > 0)') is not true then
    return null;
  end if;
  return (select jsonb_agg(case jsonb_typeof(error -> 'logs_end') when 'number'
                           then error || jsonb_build_object('logs_end', greatest((error -> 'logs_end')::numeric - dropped, 0))
                           else error end order by place)
          from jsonb_array_elements(errors) with ordinality each (error, place));
end $$;
