apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata:
  name: postgresql
spec:
  topologies:
    - name: replication
      default: true
      components:
        - {name: postgresql, compDef: postgresql-}
---
# The driver sets the sizes of the log before it reads these files, and whatever replication needs after.
apiVersion: v1
kind: ConfigMap
metadata:
  name: postgresql-config-template-1.0.0
  namespace: ashlar-system
data:
  postgresql.conf: |
    {{- $mebibytes := div (int .MEMORY_LIMIT) 1048576 }}
    {{- if gt $mebibytes 0 }}
    shared_buffers = {{ max 16 (div $mebibytes 4) }}MB
    effective_cache_size = {{ max 32 (div $mebibytes 2) }}MB
    {{- end }}
    max_connections = 200
    max_wal_senders = 32
    max_replication_slots = 32
    wal_level = replica
    timezone = UTC
    log_timezone = UTC
  pg_hba.conf: |
    host all all all scram-sha-256
    host replication all all scram-sha-256
