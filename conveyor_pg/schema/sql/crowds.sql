-- Estimates for a backlog that is too large to count at every refresh. A crowd is the jobs of one name in one
-- state, or the waiting jobs of one group, when a sample has seen enough of them. All else is counted exactly.

-- `held` and `behind` are as in count_grouped(), and `behind` is null if no job in the sample is ordered. A crowd
-- with a group is also part of its name's.
create type conveyor.crowd as (
  queue_name text collate "C", name text collate "C", group_name text collate "C", state text collate "C",
  jobs bigint, held bigint, behind bigint, since timestamptz, has_groups boolean
);

-- What group_standings() says of one job that is due, for callers that cannot read the whole queue.
create function conveyor.standing_of(queue text, job_name text, wanted text, is_ordered boolean)
returns table (standing text) language sql stable as $$
  select case
    when wanted is null then 'waiting'
    when exists (select from conveyor.group_pauses_covering(queue, job_name, wanted)) then 'held'
    when not is_ordered then 'waiting'
    else (select case when state = 'active' then 'waiting'
                      when name <> job_name and (conveyor.is_held(queue, name) or conveyor.is_group_held(queue, name, wanted))
                        then 'held'
                      when state = 'waiting' or state = 'delayed' and run_at <= statement_timestamp() then 'waiting'
                      else 'delayed' end
          from conveyor.ordered_head(queue, wanted)) end
  offset 0
$$;

-- A sample with many jobs is thinned to about 8,000 before each one's group is looked up.
create function conveyor.estimate_crowds() returns setof conveyor.crowd language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  return query
    with seen as materialized (
      select page, weight, (job).queue_name, (job).name, (job).state, (job).group_name, (job).ordered, (job).due_at
      from conveyor.sample_pages() where (job).state in ('waiting', 'delayed', 'failed')
    ), sample as materialized (
      select page, weight * thinning as weight, queue_name::text, name::text, state::text, group_name, ordered,
             due_at, standing
      from (select count(*) / 8000 + 1 from seen having sum(weight) >= conveyor.least_crowd()) t (thinning), seen,
           conveyor.standing_of(queue_name, name, case when state = 'waiting' then group_name end, ordered)
      where page % thinning = 0)
    select queue_name, name, null, state, sum(weight)::bigint,
           coalesce(sum(weight) filter (where standing = 'held'), 0)::bigint,
           (sum(case standing when 'delayed' then weight else 0 end) filter (where ordered))::bigint,
           min(due_at::timestamptz) filter (where state = 'waiting' and standing = 'waiting'), count(group_name) > 0
    from sample group by queue_name, name, state having conveyor.is_evidence(count(*), count(distinct page))
    union all
    select queue_name, coalesce(name, '__all__'), group_name, 'waiting', sum(weight)::bigint, 0, 0, null, true
    from sample where state = 'waiting' and group_name is not null
    group by queue_name, group_name, rollup (name) having conveyor.is_evidence(count(*), count(distinct page));
end $$;

create function conveyor.crowds_in(crowds conveyor.crowd[], queue text) returns setof conveyor.crowd
language sql immutable rows 1 as $$
  select * from unnest(crowds) where queue_name = queue and group_name is null
$$;

-- The ranges of names that lie between the crowds of one state. Neither end belongs to its range.
create function conveyor.names_around(crowds conveyor.crowd[], queue text, wanted text)
returns table (above text, below text) language sql immutable as $$
  select coalesce(lag(name) over (order by name), ''), name
  from (select name from conveyor.crowds_in(crowds, queue) where state = wanted
        union all select repeat(E'\xf4\x8f\xbf\xbf', 64)) ends
$$;

-- count_grouped(), with the estimates of the crowds in place of their jobs.
create function conveyor.count_grouped_around(queue text, crowds conveyor.crowd[])
returns table (job_name text, held bigint, behind bigint, since timestamptz) language plpgsql stable rows 1
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  if not exists (select from conveyor.crowds_in(crowds, queue) where has_groups) then
    return query
      select * from conveyor.count_grouped(queue)
      union all
      select name, 0, 0, c.since from conveyor.crowds_in(crowds, queue) c;
    return;
  end if;
  return query
    select name, c.held, c.behind, c.since from conveyor.crowds_in(crowds, queue) c
    union all
    select name, count(*) filter (where standing = 'held'), count(*) filter (where standing = 'delayed'),
           min(due_at::timestamptz) filter (where standing = 'waiting')
    from (select j.* from conveyor.names_around(crowds, queue, 'waiting'),
            lateral (select * from conveyor.job_times
                     where state = 'waiting' and queue_name = queue and name > above and name < below offset 0) j
          union all
          (select * from conveyor.job_times where state = 'delayed' and queue_name = queue and run_at <= statement_timestamp())
          offset 0) due,
         conveyor.standing_of(queue, name, group_name, ordered)
    where group_name is not null and not conveyor.is_expired(state, expires_at) group by name;
end $$;
