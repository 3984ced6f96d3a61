-- Deletes one batch of the jobs that ended in `state` long enough ago. It reads the index jobs_by_state.
with pruned as (
  delete from conveyor.jobs where ctid = any (array(
    select old.ctid from conveyor.names_in_state(%(queue)s, %(state)s) known (name), lateral (
      select ctid from conveyor.jobs j
      where state = %(state)s and queue_name = %(queue)s and j.name = known.name
        and finished_at < statement_timestamp() - make_interval(secs => %(seconds)s)
        and (dedup_until is null or dedup_until < statement_timestamp())
        and (parent_id is null or not conveyor.is_needed_by(parent_id))
      order by finished_at limit %(batch)s for update skip locked) old
    limit %(batch)s))
  returning 1)
select count(*) from pruned
