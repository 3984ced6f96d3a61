-- Whether this worker should do these chores now. It keeps its turn by asking again. Another takes over
-- once it is late or its lease has ended. Asking in vain writes nothing.
with turn as materialized (
  select worker_id = %(worker)s or taken_at < statement_timestamp() - make_interval(secs => %(patience)s)
           or conveyor.is_silent(worker_id) as is_free
  from conveyor.chore_turns where chores = %(chores)s
), renewed as (
  update conveyor.chore_turns set worker_id = %(worker)s, taken_at = statement_timestamp()
  where (table turn) and chores = (
    select chores from conveyor.chore_turns where chores = %(chores)s for no key update skip locked)
), first as (
  insert into conveyor.chore_turns select %(chores)s, %(worker)s, statement_timestamp()
  where not exists (table turn) on conflict do nothing)
select coalesce((table turn), true)
