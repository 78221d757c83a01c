# Prometheus rules. docs/monitoring.md says how to load them.
groups:
  - name: ashlar-operator
    rules:
      - alert: AshlarHasNoLeader
        expr: absent(ashlar_leading == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No operator works, so nothing fails over or is repaired."
      - alert: AshlarQueueIsLong
        expr: ashlar_queue_due > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The operator does not keep up with its work."
      - alert: AshlarClusterIsStuck
        expr: ashlar_cluster_overdue_waits > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Cluster {{ $labels.namespace }}/{{ $labels.cluster }} waits for longer than is normal ({{ $labels.reason }}). Run: ashlar why {{ $labels.cluster }} -n {{ $labels.namespace }}"
      - alert: AshlarFailoverIsBlocked
        expr: ashlar_cluster_overdue_waits{reason="FailoverBlocked"} > 0
        labels: {severity: critical}
        annotations:
          summary: "Cluster {{ $labels.namespace }}/{{ $labels.cluster }} has no primary. Run: ashlar why {{ $labels.cluster }} -n {{ $labels.namespace }}"
      - alert: AshlarTopologyIsStuck
        expr: ashlar_topology_overdue_waits > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the kind {{ $labels.kind }} in {{ $labels.namespace }} wait ({{ $labels.reason }})."
      - alert: AshlarFailoversRepeat
        expr: sum by (namespace, cluster, component) (increase(ashlar_failovers_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Cluster {{ $labels.namespace }}/{{ $labels.cluster }} has failed over three times in half an hour."
      - alert: AshlarBackupsFail
        expr: ashlar_backup_failing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A scheduled backup of Cluster {{ $labels.namespace }}/{{ $labels.cluster }} is in trouble."
      - alert: AshlarBackupIsOld
        expr: >-
          time() - max by (namespace, cluster) (ashlar_backup_last_timestamp_seconds) > 2 * 86400
          and on (namespace, cluster) ashlar_backup_failing
          and on (namespace, cluster) ashlar_cluster_phase{phase!="Stopped"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The newest backup of Cluster {{ $labels.namespace }}/{{ $labels.cluster }} is more than two days old."
      - alert: AshlarCertificateExpires
        expr: ashlar_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A certificate of Cluster {{ $labels.namespace }}/{{ $labels.cluster }} expires within a week."
  - name: ashlar-engines
    rules:
      - alert: AshlarEngineIsDown
        expr: pg_up == 0 or mysql_up == 0 or redis_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The engine in {{ $labels.namespace }}/{{ $labels.pod }} does not answer."
      - alert: AshlarReplicaLags
        expr: pg_replication_lag_seconds > 60 or mysql_slave_status_seconds_behind_master > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.namespace }}/{{ $labels.pod }} is {{ $value | humanizeDuration }} behind."
      - alert: AshlarConnectionsRunOut
        expr: >-
          sum without (datid, datname) (pg_stat_database_numbackends) / pg_settings_max_connections > 0.9
          or mysql_global_status_threads_connected / mysql_global_variables_max_connections > 0.9
          or redis_connected_clients / redis_config_maxclients > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses {{ $value | humanizePercentage }} of its connections."
