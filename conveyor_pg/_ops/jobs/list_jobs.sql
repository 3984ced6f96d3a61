-- Paged by id, which never changes. It is planned for each call, so the conditions and the order
-- that do not apply fold away.
select {job_columns} from conveyor.jobs j, conveyor.job_fields(j, %(brief)s) f
where j.id = any (array(
  select id from conveyor.jobs
  where (%(queue)s = '__all__' or queue_name = %(queue)s) and (%(name)s = '__all__' or name = %(name)s)
    and (%(state)s::text is null or state = %(state)s)
    and (%(parent)s::bigint is null or parent_id = %(parent)s)
    and (%(after)s::bigint is null or case when %(oldest_first)s then id > %(after)s else id < %(after)s end)
  -- The oldest job of a state may lie past millions of others in the primary key. "+ 0" hides that
  -- index, so the first page is sorted out of the state's own.
  order by case when %(oldest_first)s and %(after)s::bigint is null and %(state)s <> 'completed' then id + 0 end,
           case when %(oldest_first)s then id end, case when not %(oldest_first)s then id end desc
  limit %(limit)s))
order by case when %(oldest_first)s then j.id end, j.id desc
