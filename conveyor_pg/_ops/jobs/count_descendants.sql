-- The jobs in one of `states` that lie below those of the given jobs that are.
select count(*) from (
  select unnest(conveyor.with_descendants(array(
    select id from conveyor.jobs where id = any (%(ids)s::bigint[]) and (state = any (%(states)s::text[])) is true)))
  except select unnest(%(ids)s::bigint[])) below (id),
lateral (select from conveyor.jobs where id = below.id and (state = any (%(states)s::text[])) is true offset 0) reached
