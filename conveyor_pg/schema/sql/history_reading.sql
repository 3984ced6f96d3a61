-- Reading the history, at a cost that does not grow with it.

-- Each query below orders by exactly one index's columns, so that no other plan fits.
create index history_by_queue on conveyor.pause_history (queue_name, id);
create index history_by_name on conveyor.pause_history (job_name, id);
create index history_by_target on conveyor.pause_history ((array[queue_name, job_name]), id);

-- The latest entries that reach any of a target's jobs, newest first.
create function conveyor.latest_history(queue text, name text, most integer) returns setof conveyor.pause_history
language plpgsql stable set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
  if queue = '__all__' and name = '__all__' then
    return query select * from conveyor.pause_history order by id desc limit most;
  elsif name = '__all__' then
    return query select h.* from unnest(array[queue, '__all__']) q, lateral (
      select * from conveyor.pause_history where queue_name >= q and queue_name <= q
      order by queue_name desc, id desc limit most) h
    order by id desc limit most;
  elsif queue = '__all__' then
    return query select h.* from unnest(array[name, '__all__']) n, lateral (
      select * from conveyor.pause_history where job_name >= n and job_name <= n
      order by job_name desc, id desc limit most) h
    order by id desc limit most;
  else
    return query select h.* from unnest(array[queue, '__all__']) q, unnest(array[name, '__all__']) n, lateral (
      select * from conveyor.pause_history where array[queue_name, job_name] between array[q, n] and array[q, n]
      order by array[queue_name, job_name] desc, id desc limit most) h
    order by id desc limit most;
  end if;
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
