-- Reading one level of a flow, at a cost that does not grow past a bound with its width.

-- For each parent and state that has any: how many children, up to `most`, and the first few of them.
create function conveyor.children_by_state(parents bigint[], states text[], shown integer, most integer)
returns table (parent bigint, its_state text, total bigint, ids bigint[]) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
  return query
    select above, wanted, counted.children, array(
      select id from (select id from conveyor.jobs where parent_id = above and state = wanted limit 500) any_few
      order by id limit shown)
    from unnest(parents) above, unnest(states) wanted, lateral (
      select count(*) from (select from conveyor.jobs where parent_id = above and state = wanted limit most) each
    ) counted (children)
    where counted.children > 0;
end $$;
