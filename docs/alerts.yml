# Example Prometheus rules. A counter has no series until it first counts, hence the `unless`.
groups:
  - name: countermand
    rules:
      - alert: CountermandUndoFailed
        expr: |
          increase(countermand_failed_undos_total[10m]) > 0
          or (countermand_failed_undos_total unless countermand_failed_undos_total offset 10m)
        labels: {severity: page}
        annotations:
          summary: "The undo {{ $labels.undo }} failed. Run: countermand ls --needs-attention"
      - alert: CountermandChildNotStopped
        expr: |
          increase(countermand_unconfirmed_children_total[10m]) > 0
          or (countermand_unconfirmed_children_total
              unless countermand_unconfirmed_children_total offset 10m)
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.agent }} was not seen to stop, and may still be spending."
      - alert: CountermandOrphan
        expr: |
          increase(countermand_orphans_total[10m]) > 0
          or (countermand_orphans_total unless countermand_orphans_total offset 10m)
        labels: {severity: ticket}
        annotations:
          summary: "A run was terminated or timed out. Run: countermand ls --reason orphaned"
      - alert: CountermandCancelsAreSlow
        expr: |
          sum(increase(countermand_objective_missed_total{objective="stop"}[1h]))
          > 0.05 * sum(increase(countermand_stop_latency_seconds_count[1h]))
        labels: {severity: ticket}
        annotations:
          summary: "Over 5% of stops missed the objective. Run: countermand audit ID"
      - alert: CountermandWorkersAreBehind
        expr: |
          histogram_quantile(0.95, sum by (le) (
            rate(temporal_workflow_task_schedule_to_start_latency_seconds_bucket[5m]))) > 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Cancels wait over a second for a worker. Run: countermand doctor"
