apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata:
  name: mysql
spec:
  topologies:
    - name: semisync
      default: true
      components:
        - {name: mysql, compDef: '^mysql-\d'}
    # No built-in definition runs ProxySQL, group replication or Orchestrator. A Cluster that asks for one is told so.
    - name: semisync-proxysql
      components:
        - {name: mysql, compDef: '^mysql-\d'}
        - {name: proxysql, compDef: proxysql-mysql-}
    - name: mgr
      components:
        - {name: mysql, compDef: mysql-mgr-}
    - name: mgr-proxysql
      components:
        - {name: mysql, compDef: mysql-mgr-}
        - {name: proxysql, compDef: proxysql-mysql-}
    - name: orc
      components:
        - {name: mysql, compDef: mysql-orc-}
    - name: orc-proxysql
      components:
        - {name: mysql, compDef: mysql-orc-}
        - {name: proxysql, compDef: proxysql-mysql-}
---
# The driver's own settings are on the command line, and override these.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mysql-config-template-1.0.0
  namespace: ashlar-system
data:
  my.cnf: |
    [mysqld]
    {{- $mebibytes := div (int .MEMORY_LIMIT) 1048576 }}
    {{- if ge $mebibytes 2048 }}
    innodb_buffer_pool_size={{ div $mebibytes 2 }}M
    {{- else if gt $mebibytes 0 }}
    innodb_buffer_pool_size={{ max 32 (div $mebibytes 4) }}M
    performance_schema=OFF
    {{- end }}
    max_connections=500
    binlog_expire_logs_seconds=604800
    max_binlog_size=64M
