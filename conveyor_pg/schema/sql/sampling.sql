-- Samples of the jobs, for figures that must cost the same however many jobs there are.

-- What reports may read of a job, with its place in the table. `started_at` is null unless the job has
-- started since it last fell due.
create view conveyor.job_times as
  select ctid as location, queue_name, name, state, group_name, ordered, run_at, expires_at,
         greatest(created_at, run_at) as due_at,
         case when started_at between run_at and coalesce(finished_at, statement_timestamp()) then started_at end as started_at,
         finished_at
  from conveyor.jobs;

-- Cuts the places from 1 to `total` into at most `most` equal parts, and picks one place in each at random.
create function conveyor.pick_places(total integer, most integer) returns table (place integer, weight bigint)
language sql rows 10 as $$
  select (low + 1 + floor(random() * (high - low)))::integer, high - low
  from (select total::bigint * (n - 1) / least(total, most), total::bigint * n / least(total, most)
        from generate_series(1, least(total, most)) n) parts (low, high)
$$;

-- The jobs on at most 1,500 evenly spaced pages of the table. Each stands for `weight` jobs.
create function conveyor.sample_pages() returns table (page bigint, weight bigint, job conveyor.job_times)
language sql stable as $$
  select n, stride, j
  from (select pg_relation_size(format('%I.jobs', 'conveyor')) / current_setting('block_size')::bigint offset 0) size (pages),
       lateral (select pages / 1500 + 1) spacing (stride), generate_series(0, pages / stride) n,
       lateral (select j from conveyor.job_times j
                where location >= format('(%s,0)', n * stride + stride / 2)::tid
                  and location < format('(%s,0)', n * stride + stride / 2 + 1)::tid offset 0) found
  where stride > 1
$$;

-- Fewer jobs than this are quick to count, so they are never estimated.
create function conveyor.least_crowd() returns bigint language sql immutable return 30000;

-- Whether a sample has seen enough of some jobs to estimate their number.
create function conveyor.is_evidence(jobs bigint, pages bigint) returns boolean language sql immutable
  return jobs >= 50 and pages >= 10;
