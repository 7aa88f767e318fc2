groups:
  - name: holdoff
    rules:
      # By age and not by count, since a count that is wrongly reset reaches no limit.
      - alert: HoldoffKeyKeepsFailing
        expr: max by (job, holdoff_policy) (holdoff_keys_oldest_failing_seconds) > 30 * 60
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A key under policy {{ $labels.holdoff_policy }} has been failing for over 30 minutes.
          description: Run `holdoff status STORE` to see which key, and why.

      - alert: HoldoffKeyNearItsLimit
        expr: max by (job, holdoff_policy) (holdoff_keys_nearest_limit) >= 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A key under policy {{ $labels.holdoff_policy }} has used most of its retries.
          description: Run `holdoff status STORE` to see how many are left.

      # A counter appears with its first give-up, which `increase` alone would miss.
      - alert: HoldoffGaveUp
        expr: |
          sum by (job, holdoff_policy, holdoff_rule) (
            increase(holdoff_give_ups_total{holdoff_rule!="aborted"}[15m]) > 0
            or (holdoff_give_ups_total{holdoff_rule!="aborted"} unless holdoff_give_ups_total offset 15m)
          )
        labels:
          severity: warning
        annotations:
          summary: Work under policy {{ $labels.holdoff_policy }} gave up by rule {{ $labels.holdoff_rule }}.
          description: Run `holdoff history STORE KEY` to see why, and `holdoff revive STORE KEY` once it is mended.

      - alert: HoldoffKeysNeedAPerson
        expr: max by (job, holdoff_phase) (holdoff_keys{holdoff_phase=~"damaged|unknown|stopping"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Some keys have been {{ $labels.holdoff_phase }} for 15 minutes.
          description: The controller's log names them, and the error.

      - alert: HoldoffKeysHeldBack
        expr: max by (job, holdoff_policy, holdoff_held_by) (holdoff_keys{holdoff_phase="held"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Launches under policy {{ $labels.holdoff_policy }} have been held by {{ $labels.holdoff_held_by }} for 30 minutes.
          description: Run `holdoff status STORE` to see which keys. If it is a pause, `holdoff resume STORE` ends it.

      - alert: HoldoffNodeLost
        expr: max by (job, holdoff_place) (holdoff_keys_stuck{error_type="pod:NodeLost"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Work is stuck on the node {{ $labels.holdoff_place }}, which is silent.
          description: Bring the node back. If it is off for good, run `kubectl delete node {{ $labels.holdoff_place }}`.
