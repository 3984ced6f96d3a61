-- Admission: the one mechanism under limits, ramps and canaries. A queue that has none of them never
-- comes here. One that does claims under a lock of its own, so that counts and tokens are exact.

-- Only a claim writes here, so no console transaction can block one.
create table conveyor.buckets (
  queue_name text collate "C",
  job_name   text collate "C",
  tokens     float8 not null,
  counted_at timestamptz not null,
  primary key (queue_name, job_name)
) with (fillfactor = 20);
comment on table conveyor.buckets is 'conveyor-pg: private; the state of each rate limit';

-- A gate is a job name, or '__all__', with how many of its jobs may start now.
create type conveyor.gate as (job_name text collate "C", allowance integer, tokens float8, refill float8);

-- A rate of N a period is a bucket that holds 1 + 4% of N and refills at 96% of the rate. So no
-- window of one period ever sees more than N starts, and a worker that is a little late loses nothing.
create function conveyor.gates(queue text, moment timestamptz) returns conveyor.gate[] language plpgsql as $$
begin
  return array(
    select (job_name, greatest(0, least(floor(available), concurrency - running, 1000000)),
            available, 0.96 * pace)::conveyor.gate
    from (select job_name, max(concurrency) as concurrency, min(per_second) as pace, min(period) as period
          from (select job_name, concurrency, per_second, period from conveyor.limits where queue_name = queue
                union all
                select job_name, null, per_second, 1 from conveyor.ramp_status where queue_name = queue) rules
          group by job_name) rule,
    lateral (select case when concurrency is null then null
                         when job_name = '__all__' then (select count(*) from conveyor.jobs
                                                         where state = 'active' and queue_name = queue)
                         else (select count(*) from conveyor.jobs
                               where state = 'active' and queue_name = queue and name = job_name) end
            ) counted (running),
    lateral (select case when pace is not null then least(1 + 0.04 * pace * period, coalesce((
               select tokens + 0.96 * pace * greatest(0, date_part('epoch', moment - counted_at))
               from conveyor.buckets b where (b.queue_name, b.job_name) = (queue, rule.job_name)), 1)) end
            ) bucket (available));
end $$;

-- Like lock_next_jobs. `taken` is null if another worker is admitting; `wait` is the seconds until
-- a rate that is used up allows more.
create function conveyor.admit_jobs(
  who conveyor.claimant, slots integer, last_priority integer, last_id bigint,
  out taken tid[], out started timestamptz, out wait float8
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  queue constant text := who.queue;
  handled constant text[] := who.handled;
  held constant text[] := who.held;
  is_open constant boolean := '__all__' <> all (held);
  gates conveyor.gate[];
  candidates tid[] := '{}';
begin
  if not pg_try_advisory_xact_lock(conveyor.admission_lock_key(queue)) then
    return;
  end if;
  started := clock_timestamp();
  with due as (
    select ctid, started_at from conveyor.ramps
    where queue_name = queue
      and coalesce(started_at + duration < started, is_open and job_name <> all (held))
    for update skip locked
  ), begun as (
    update conveyor.ramps set started_at = started
    where ctid = any (array(select ctid from due where started_at is null)))
  delete from conveyor.ramps where ctid = any (array(select ctid from due where started_at is not null));

  gates := conveyor.gates(queue, started);
  slots := least(slots, (select allowance from unnest(gates) where job_name = '__all__'));

  -- Candidates: the best of the free names, by the fast path; of each gated name, what it is
  -- allowed; and canaries. A gated name's backlog is stepped over like a paused one.
  if slots > 0 and is_open then
    candidates := conveyor.lock_next_jobs(
      who, array(select job_name from unnest(gates) where job_name <> '__all__'), slots, last_priority, last_id);
    candidates := candidates || array(
      select locked.ctid from unnest(gates) gate, lateral (
        select ctid from (
          select ctid, name from conveyor.jobs j
          where queue_name = queue and state = 'waiting' and name >= gate.job_name and name <= gate.job_name
            and conveyor.may_take(who, j)
          order by name, priority, id limit least(gate.allowance, slots) for update skip locked) head) locked
      where gate.job_name <> all (held) and (handled is null or gate.job_name = any (handled)));
  end if;
  if slots > 0 and held <> '{}' then
    candidates := candidates || array(
      select locked.ctid from conveyor.canaries pass, lateral (
        select ctid from conveyor.jobs j
        where id = pass.job_id
          and (state = 'waiting' and conveyor.may_take(who, j) and (handled is null or name = any (handled))
               and conveyor.is_held_only_by(queue, name, pause_queue, pause_name, pause_hold)) is true
        for update skip locked) locked
      where pass.queue_name = queue);
  end if;

  with ranked as (
    select ctid, id, priority, name, row_number() over (partition by name order by priority, id) as place
    from conveyor.jobs where ctid = any (candidates)
  ), admitted as (
    select ctid, id, name from ranked left join unnest(gates) gate on gate.job_name = ranked.name
    where place <= coalesce(gate.allowance, slots) order by priority, id limit slots
  ), passes_used as (
    delete from conveyor.canaries where ctid = any (array(
      select ctid from conveyor.canaries where job_id = any (array(select id from admitted)) for update skip locked))
  ), charged as (
    select job_name, refill, tokens, (select count(*) from admitted where job_name in (name, '__all__')) as spent
    from unnest(gates) where tokens is not null
  ), saved as (
    insert into conveyor.buckets select queue, job_name, tokens - spent, started from charged where spent > 0
    on conflict (queue_name, job_name) do update set tokens = excluded.tokens, counted_at = started)
  -- At least 10 ms, for a batch; at most a second, as a ramp's rate may have risen by then.
  select array(select ctid from admitted),
         (select min(least(1, greatest(0.01, (1 - tokens + spent) / refill))) from charged where tokens - spent < 1)
  into taken, wait;
end $$;
revoke execute on function conveyor.admit_jobs from public;
