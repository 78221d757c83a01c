apiVersion: v1
kind: ConfigMap
metadata:
  name: redis-cluster-config-template-1.0.0
  namespace: ashlar-system
data:
  redis.conf: |
    appendonly yes
    appendfsync everysec
    save ""
    maxmemory-policy volatile-lru
    repl-backlog-size 8mb
    repl-diskless-sync-delay 0
    cluster-node-timeout 4000
    cluster-require-full-coverage no
