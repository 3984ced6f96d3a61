-- Which of a target's jobs are running, and waiting until none is.

-- Any part of the target may be '__all__'. A job whose worker is presumed dead does not count.
-- It reads the index jobs_by_state, and no payload.
create function conveyor.running_jobs_of(queue text, job_name text, wanted_group text, observed interval)
returns table (id bigint, queue_name text, name text, worker_id text, started_at timestamptz, group_name text)
language sql stable as $$
  select id, queue_name, name, worker_id, started_at, group_name from conveyor.jobs
  where state = 'active' and (queue = '__all__' or queue_name = queue) and conveyor.name_covers(job_name, queue_name, name)
    and (wanted_group = '__all__' or group_name = wanted_group) is true
    and not conveyor.is_presumed_dead(worker_id, observed)
  order by started_at, id
$$;

-- Release 0.1 calls this one.
create function conveyor.running_jobs(queue text, job_name text, observed interval)
returns table (id bigint, queue_name text, name text, worker_id text, started_at timestamptz)
language sql stable as $$
  select id, queue_name, name, worker_id, started_at from conveyor.running_jobs_of(queue, job_name, '__all__', observed)
$$;

create procedure conveyor.wait_for_jobs(queue text, job_name text, wanted_group text, timeout interval)
language plpgsql as $$
declare
  running text;
begin
  perform conveyor.check_pause_name('queue_name', queue), conveyor.check_pause_name('job_name', job_name);
  loop
    commit;  -- This gives each look a new snapshot, and fails if the caller has not committed its pause.
    select string_agg(format('job %s %s on worker %s', r.id, to_json(r.name), r.worker_id), ', ')
    into running
    from conveyor.running_jobs_of(queue, job_name, wanted_group, clock_timestamp() - statement_timestamp()) r;
    exit when running is null;
    if clock_timestamp() - statement_timestamp() >= timeout then
      raise 'still running after %: %', timeout, left(running, 2000);
    end if;
    perform pg_sleep(0.05);
  end loop;
end $$;

create procedure conveyor.wait_until_idle(
  queue_name text, job_name text default '__all__', timeout interval default null
) language plpgsql as $$
begin
  call conveyor.wait_for_jobs(queue_name, job_name, '__all__', timeout);
end $$;

create procedure conveyor.wait_until_group_idle(
  queue_name text, group_name text, job_name text default '__all__', timeout interval default null
) language plpgsql as $$
begin
  call conveyor.wait_for_jobs(queue_name, job_name, conveyor.check_one_group(group_name), timeout);
end $$;
