-- Aliases. A task or a definition may also run the jobs that are stored under its earlier names, and a
-- pause of its name then holds those too. Limits, ramps and breakers go by the stored name alone.
-- Workers fill this table (worker_aliases.sql), and a claim reads it only if it has found a pause.

create table conveyor.job_aliases (
  queue_name text collate "C",
  alias      text collate "C",
  job_name   text collate "C",
  primary key (queue_name, alias, job_name)
);
comment on table conveyor.job_aliases is 'conveyor-pg: the other names whose jobs a pause of job_name holds';

-- The name that a job is stored under, and each name that it is an alias of.
create function conveyor.pausable_names(queue text, stored text) returns text[] language plpgsql stable
set enable_seqscan = off set jit = off as $$
begin
  return stored || array(select job_name from conveyor.job_aliases where (queue_name, alias) = (queue, stored));
end $$;

-- The reverse: a name, and each of its aliases.
create function conveyor.stored_names(queue text, wanted text) returns text[] language plpgsql stable
set enable_seqscan = off set jit = off as $$
begin
  return wanted || array(select alias from conveyor.job_aliases where queue_name = queue and job_name = wanted);
end $$;

-- Whether a pause that gives `paused` as its job name applies to the jobs stored under a name.
create function conveyor.name_covers(paused text, queue text, stored text) returns boolean language sql stable
  return paused in (stored, '__all__') or paused = any (conveyor.pausable_names(queue, stored));
