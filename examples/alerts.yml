# Prometheus alert rules for conveyor-pg. The thresholds are a start: set them by what your jobs
# promise. With several databases, add the label that tells them apart to each `by` and `on`.
groups:
  - name: conveyor-pg
    rules:
      # A pause with no end that is an hour old, or any pause that is a day old. Held jobs are not
      # runnable, so no other rule here sees them.
      - alert: ConveyorPauseForgotten
        expr: |
          max by (queue, job_name, hold) (
            (conveyor_pause_age_seconds{hold!="breaker"} > 3600
              unless conveyor_pause_end_timestamp_seconds)
            or conveyor_pause_age_seconds{hold!="breaker"} > 86400
          )
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job_name }} in {{ $labels.queue }} has been paused for
            {{ $value | humanizeDuration }}, under the hold {{ $labels.hold }}
          description: "`conveyor-pg status` says who paused it, why, and what it holds."

      # A breaker's pause is nobody's oversight. It moves between open and testing until jobs pass.
      - alert: ConveyorBreakerOpen
        expr: max by (queue, job_name) (conveyor_breaker_state{state="closed"}) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The breaker of {{ $labels.job_name }} in {{ $labels.queue }} is not closing
          description: Its test jobs keep failing. `conveyor-pg jobs show ID` has their errors.

      # Nothing ends this by itself, and the group's held jobs are not runnable.
      - alert: ConveyorGroupHeldByFailure
        expr: max by (queue) (conveyor_groups_held_by_failure) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Failed ordered jobs hold {{ $value }} of the groups in {{ $labels.queue }}
          description: "`conveyor-pg status` names each job and its cause. Retry it, or remove it."

      # Time spent held counts towards a job's age, so `for` gives a resumed queue time to catch up.
      - alert: ConveyorJobsWaitingTooLong
        expr: max by (queue, job_name) (conveyor_oldest_runnable_age_seconds) > 600
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            A runnable {{ $labels.job_name }} in {{ $labels.queue }} has waited
            {{ $value | humanizeDuration }}
          description: "`conveyor-pg explain ID` says whether a limit or too few workers is why."

      - alert: ConveyorNoWorker
        expr: |
          max by (queue, job_name) (conveyor_jobs{state="runnable"}) > 0
          and on (queue, job_name) max by (queue, job_name) (conveyor_eligible_workers) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            No worker takes {{ $labels.job_name }} in {{ $labels.queue }}, and {{ $value }} are
            runnable
          description: "`conveyor-pg workers` lists the live ones, and which are paused."

      # Over a tenth of attempts, and at least five, so that one failure on a quiet queue is quiet.
      - alert: ConveyorAttemptsFailing
        expr: |
          sum by (queue, job_name) (increase(conveyor_attempts_total{outcome!="completed"}[10m]))
            / sum by (queue, job_name) (increase(conveyor_attempts_total[10m])) > 0.1
          and
          sum by (queue, job_name) (increase(conveyor_attempts_total{outcome!="completed"}[10m])) >= 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of attempts at {{ $labels.job_name }} in
            {{ $labels.queue }} fail
          description: The workers log each failure, and `conveyor-pg jobs show ID` has the errors.

      # While either of these fires, the rules on gauges above are blind.
      - alert: ConveyorDatabaseDown
        expr: conveyor_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The conveyor-pg exporter cannot read its database
          description: Its log has the reason, and `conveyor-pg doctor` checks the rest.

      - alert: ConveyorExporterDown
        expr: absent(conveyor_up)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No conveyor-pg exporter is being scraped
          description: Check that `conveyor-pg metrics --port` is running, and can be reached.
