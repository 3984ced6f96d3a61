select start, step, completed, failed, waiting, run_median, run_p95, estimated
from make_interval(secs => %(step)s) step, conveyor.get_activity(
  %(queue)s, %(name)s, make_interval(secs => %(resolution)s), step, %(points)s::integer, %(exact)s)
