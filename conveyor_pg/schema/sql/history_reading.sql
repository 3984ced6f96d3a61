-- Reading the history, at a cost that does not grow with it.

-- Entries about groups can outnumber the rest by thousands, so each kind is read apart: 0 is about no
-- group, 1 is what a person did to one, and 2 is what a machine did. The indexes spell this out.
create function conveyor.kind_of_entry(group_name text, actor text) returns integer language sql immutable
  return case when group_name is null then 0 when actor ~ '^(job [0-9]+|breaker|order)$' then 2 else 1 end;

-- Each query below orders by exactly one index's columns, so that no other plan fits.
create index history_by_kind on conveyor.pause_history (
  (case when group_name is null then 0 when actor ~ '^(job [0-9]+|breaker|order)$' then 2 else 1 end), id);
create index history_by_queue on conveyor.pause_history (
  (case when group_name is null then 0 when actor ~ '^(job [0-9]+|breaker|order)$' then 2 else 1 end), queue_name, id);
create index history_by_name on conveyor.pause_history (
  (case when group_name is null then 0 when actor ~ '^(job [0-9]+|breaker|order)$' then 2 else 1 end), job_name, id);
create index history_by_target on conveyor.pause_history (
  (case when group_name is null then 0 when actor ~ '^(job [0-9]+|breaker|order)$' then 2 else 1 end),
  (array[queue_name, job_name]), id);
create index history_by_group on conveyor.pause_history (group_name, id) where group_name is not null;

-- The latest entries of the kinds up to `last_kind` that reach any of a target's jobs, newest first.
create function conveyor.latest_history(queue text, name text, most integer, last_kind integer default 2)
returns setof conveyor.pause_history language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
  if queue = '__all__' and name = '__all__' and last_kind = 2 then
    return query select * from conveyor.pause_history order by id desc limit most;
  elsif queue = '__all__' and name = '__all__' then
    return query select h.* from generate_series(0, last_kind) kind, lateral (
      select * from conveyor.pause_history where conveyor.kind_of_entry(group_name, actor) between kind and kind
      order by conveyor.kind_of_entry(group_name, actor) desc, id desc limit most) h
    order by id desc limit most;
  elsif name = '__all__' then
    return query select h.* from unnest(array[queue, '__all__']) q, generate_series(0, last_kind) kind, lateral (
      select * from conveyor.pause_history
      where conveyor.kind_of_entry(group_name, actor) = kind and queue_name between q and q
      order by queue_name desc, id desc limit most) h
    order by id desc limit most;
  elsif queue = '__all__' then
    return query select h.* from unnest(array[name, '__all__']) n, generate_series(0, last_kind) kind, lateral (
      select * from conveyor.pause_history
      where conveyor.kind_of_entry(group_name, actor) = kind and job_name between n and n
      order by job_name desc, id desc limit most) h
    order by id desc limit most;
  else
    return query select h.*
    from unnest(array[queue, '__all__']) q, unnest(array[name, '__all__']) n, generate_series(0, last_kind) kind, lateral (
      select * from conveyor.pause_history
      where conveyor.kind_of_entry(group_name, actor) = kind
        and array[queue_name, job_name] between array[q, n] and array[q, n]
      order by array[queue_name, job_name] desc, id desc limit most) h
    order by id desc limit most;
  end if;
end $$;

-- The same for one group's jobs. It reads no entry of any other group.
create function conveyor.latest_group_history(queue text, name text, wanted text, most integer)
returns setof conveyor.pause_history language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
  return query
    select * from conveyor.latest_history(queue, name, most, 0)
    union all
    select h.* from unnest(array[wanted, '__all__']) g, lateral (
      select * from conveyor.pause_history
      where group_name between g and g and conveyor.intersects(queue_name, job_name, queue, name) is true
      order by group_name desc, id desc limit most) h
    order by id desc limit most;
end $$;

-- The id of the last entry that was written before a moment, or 0. An expiry cannot tell, as it bears
-- the time when its pause ended.
create function conveyor.history_id_at(moment timestamptz) returns bigint
language plpgsql stable set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return coalesce((select id from conveyor.pause_history where happened_at < moment and action <> 'expired'
                   order by id desc limit 1), 0);
end $$;

-- The entries that follow an id, oldest first.
create function conveyor.history_after(last_id bigint, most integer) returns setof conveyor.pause_history
language plpgsql stable set enable_seqscan = off set enable_sort = off set jit = off as $$
begin
  return query select * from conveyor.pause_history where id > last_id order by id limit most;
end $$;
