# For `promtool test rules`. Each rule fires for the series that is named bad, and for no other.
rule_files: [../../../contrib/monitoring/alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - {series: 'ashlar_leading{pod="standby"}', values: 0+0x700}
      - {series: 'ashlar_queue_due{pod="bad"}', values: 500+0x700}
      - {series: 'ashlar_queue_due{pod="good"}', values: 5+0x700}
      - {series: 'ashlar_cluster_overdue_waits{cluster="bad",reason="FailoverBlocked"}', values: 1+0x700}
      - {series: 'ashlar_cluster_overdue_waits{cluster="good",reason="FailoverBlocked"}', values: 0+0x700}
      - {series: 'ashlar_topology_overdue_waits{namespace="bad"}', values: 1+0x700}
      - {series: 'ashlar_failovers_total{cluster="bad"}', values: 0+1x700}
      - {series: 'ashlar_failovers_total{cluster="good"}', values: 9+0x700}
      - {series: 'ashlar_backup_failing{cluster="bad"}', values: 1+0x700}
      - {series: 'ashlar_backup_failing{cluster="good"}', values: 0+0x700}
      - {series: 'ashlar_cluster_phase{cluster="bad",phase="Running"}', values: 1+0x700}
      - {series: 'ashlar_cluster_phase{cluster="good",phase="Running"}', values: 1+0x700}
      - {series: 'ashlar_backup_last_timestamp_seconds{cluster="bad"}', values: 0+0x700}
      - {series: 'ashlar_backup_last_timestamp_seconds{cluster="good"}', values: 0+300x700}
      - {series: 'ashlar_backup_last_timestamp_seconds{cluster="deleted"}', values: 0+0x700}
      - {series: 'ashlar_certificate_expiry_timestamp_seconds{cluster="bad"}', values: 400000+0x700}
      - {series: 'ashlar_certificate_expiry_timestamp_seconds{cluster="good"}', values: 9000000+0x700}
      - {series: 'mysql_up{pod="bad"}', values: 0+0x700}
      - {series: 'pg_up{pod="good"}', values: 1+0x700}
      - {series: 'pg_replication_lag_seconds{pod="bad"}', values: 90+0x700}
      - {series: 'pg_stat_database_numbackends{pod="bad",datname="a"}', values: 50+0x700}
      - {series: 'pg_stat_database_numbackends{pod="bad",datname="b"}', values: 45+0x700}
      - {series: 'pg_settings_max_connections{pod="bad"}', values: 100+0x700}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 50h
        exp_samples: [{labels: "{}", value: 12}]
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 50h
        exp_samples: [{labels: "{}", value: 12}]
      - expr: ALERTS{cluster="good"} or ALERTS{pod="good"}
        eval_time: 50h
        exp_samples: []
