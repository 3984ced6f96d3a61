-- A lapsed lease is kept for a day, in case its worker comes back and finds itself still paused.
with forgotten as (
  delete from conveyor.worker_leases where id = any (array(
    select id from conveyor.worker_leases where seen_at + lease < statement_timestamp() - interval '1 day'
    for update skip locked))
  returning id
), queues as (delete from conveyor.other_queues where worker_id = any (array(select id from forgotten))
), turns as (
  delete from conveyor.chore_turns where chores = any (array(
    select chores from conveyor.chore_turns where taken_at < statement_timestamp() - interval '1 day'
    for update skip locked)))
delete from conveyor.worker_pauses where worker_id in (select id from forgotten)
