select queue_name, name, since, completed, failed, run_median, run_p95, wait_median, wait_p95, is_sampled, total_names
from make_interval(secs => %(resolution)s) resolution,
     date_bin(resolution, statement_timestamp() - make_interval(secs => %(seconds)s), 'epoch') since,
     conveyor.get_run_times(%(queue)s, %(name)s, resolution, since, %(limit)s::integer)
