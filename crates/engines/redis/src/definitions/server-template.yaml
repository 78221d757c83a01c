# The driver sets maxmemory before it reads these files, and ports, addresses and accounts after.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ${engine}-config-template-1.0.0
  namespace: ashlar-system
data:
  ${engine}.conf: |
    appendonly yes
    appendfsync everysec
    save ""
    maxmemory-policy volatile-lru
    repl-backlog-size 8mb
    repl-diskless-sync-delay 0
