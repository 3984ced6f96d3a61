-- The ids for a change in batches. A job that arrives later is not touched.
select coalesce(array_agg(id order by id), '{}') from conveyor.jobs
where queue_name = %(queue)s and (%(name)s = '__all__' or name = %(name)s) and state = %(state)s
  and (not %(unstarted)s or claim = 0)
  and (%(age)s::float8 is null or finished_at <= statement_timestamp() - make_interval(secs => %(age)s)
                                  and not conveyor.is_needed_by(parent_id))
