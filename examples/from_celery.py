"""The shop in docs/guides/from-celery.md, ported. Run it against a migrated database:

python examples/from_celery.py
"""

import time
from decimal import Decimal

from conveyor_pg import JobFailed, NewSchedule, Queue, Store, Worker, get_current_job

store = Store()
payments = Queue("payments", store=store)
reports = Queue("reports", store=store)


@payments.task(retry_on=ConnectionError, max_attempts=6, backoff="100ms")
def charge(order_id: int, amount: Decimal) -> Decimal:
    if get_current_job().attempt == 1:
        raise ConnectionError("the bank is busy")
    return amount


@payments.task
def total() -> Decimal:
    return sum(map(charge.result_of, get_current_job().children), Decimal())


@reports.task(timeout="500ms", max_attempts=1)
def render(report: str) -> None:
    time.sleep(3600)  # It hangs, so its process is killed.


worker = Worker(
    ["payments", "reports"],
    [charge, total, render],
    store=store,
    concurrency=2,
    isolation="process",
)


def release() -> None:
    payments.set_limit("charge", rate="100/s")
    reports.set_schedules([NewSchedule(render.new("sales"), cron="0 7 * * MON", overlap=False)])


def main() -> None:
    release()
    single = charge.using(delay=0.1, expires="10m").add(1, Decimal("9.90"))
    chord = total.new()
    chord.children = [charge.new(order_id, Decimal("2.50")) for order_id in (2, 3)]
    summed = store.add_flow(chord)
    stuck = render.add("stock")
    with worker:
        print("charged", repr(charge.wait_until_finished(single, timeout=60)))
        print("in all", total.wait_until_finished(summed, timeout=60))
        try:
            render.wait_until_finished(stuck, timeout=60)
        except JobFailed as failure:
            print("render ended with", failure.job.errors[-1].type)


if __name__ == "__main__":
    main()
