"""Makes one statement of several callers' adds, and gives each the reply that it would have had."""

import msgspec
from msgspec.structs import replace

from conveyor_pg._ops import Rows, Statement, load_sql
from conveyor_pg._ops.enqueue.encoding import Run

Share = tuple[str, Run]  # a queue's name, and a run of one job

MAX_SHARE_BYTES = 16 * 1024  # A larger job goes alone, so that it delays no other.
MAX_SHARES = 250
TIME_LIMIT = "500ms"

decode_receipt = msgspec.json.Decoder(tuple[int, list[int]]).decode


def merge(shares: list[Share]) -> Statement:
    """Neighbours that differ only in data and group become one run, which the server checks once."""
    runs: list[Run] = []
    for queue_name, run in shares:
        # Times are not compared, as the two 01:30s of the night that clocks go back are equal.
        if runs and not (run.run_at or run.expires_at):
            last = runs[-1]
            if replace(run, queue_name=queue_name, data=last.data, groups=last.groups) == last:
                last.data += run.data
                last.groups += run.groups or (None,)  # type: ignore[operator]
                continue
        groups = [*(run.groups or (None,))]
        runs.append(replace(run, queue_name=queue_name, data=[*run.data], groups=groups))
    params = {"runs": msgspec.json.encode(runs).decode(), "count": str(len(shares))}
    sql = load_sql("enqueue/add_merged_jobs")
    return Statement(sql, params, is_prepared=True, time_limit=TIME_LIMIT)


def split(reply: Rows) -> list[Rows]:
    microseconds, ids = decode_receipt(reply[0][0])
    return [[(f"[{microseconds},[{job_id}]]",)] for job_id in ids]
