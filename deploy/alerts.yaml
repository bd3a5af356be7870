# Prometheus alert rules. They expect the nodes under a job named flotilla.
groups:
  - name: flotilla
    rules:
      - alert: FlotillaNodeDown
        expr: up{job="flotilla"} == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."
      - alert: FlotillaRefusesRequests
        expr: flotilla_health_state{state=~"down|read-only"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} finds the cluster {{ $labels.state }}. Run flotilla status."
      - alert: FlotillaHasProblem
        expr: max by (job, kind) (flotilla_health_problem) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cluster has the problem {{ $labels.kind }}. flotilla status gives the remedy."
      - alert: FlotillaNoLeader
        expr: etcd_server_has_leader{job="flotilla"} == 0 or flotilla_replicas_leaderless > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} knows no leader for some keys. It is cut off, or a majority of nodes is down."
      - alert: FlotillaRangesDegraded
        expr: flotilla_ranges_degraded > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} ranges lack a healthy copy, so one more failure may stop them. Run flotilla status."
      - alert: FlotillaRepairStuck
        expr: flotilla_replicas_wrong > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has damaged replicas that it has not been able to repair. Run flotilla status."
      - alert: FlotillaDamageRepaired
        expr: increase(flotilla_repair_records_mended_total[1h]) + increase(flotilla_repair_replicas_replaced_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found and repaired damaged data. Check its disk and memory."
      - alert: FlotillaKeysLost
        expr: flotilla_lost_keys > 0
        labels: {severity: critical}
        annotations:
          summary: "No replica holds the values of {{ $value }} keys. flotilla status names them; write them again."
      - alert: FlotillaAlarm
        expr: flotilla_alarm == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} raises {{ $labels.alarm }}. Run flotilla status."
      - alert: FlotillaDiskFilling
        expr: predict_linear(flotilla_disk_free_bytes[1h], 4 * 3600) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will fill its disk within 4 hours. Compact and defragment, or add space."
      - alert: FlotillaDiskSlow
        expr: >-
          histogram_quantile(0.99, rate(etcd_disk_wal_fsync_duration_seconds_bucket{job="flotilla"}[5m])) > 0.25
          or flotilla_disk_stalled_seconds > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take {{ $value | humanizeDuration }}. Check its disk."
      - alert: FlotillaLeaderFlapping
        expr: increase(etcd_server_leader_changes_seen_total{job="flotilla"}[15m]) > 6
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Leadership keeps changing. Check the disks, CPU and network between the nodes."
      - alert: FlotillaRequestsFailing
        expr: >-
          sum by (job, instance) (rate(grpc_server_handled_total{job="flotilla", grpc_type="unary",
          grpc_code=~"Unavailable|DeadlineExceeded|ResourceExhausted|DataLoss|Internal|Unknown"}[5m]))
          / sum by (job, instance) (rate(grpc_server_handled_total{job="flotilla", grpc_type="unary"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of requests."
      - alert: FlotillaCertificateExpiring
        expr: flotilla_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.port }} certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}. Renew it."
