# A PostgreSQL that is backed up every night, and can be restored to any moment of the last week.
# It needs a default BackupRepo; in the sandbox, `ashlar sandbox s3` makes one.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: shop
  annotations:
    ashlar.dev/verify: "true" # prove each backup by restoring it
spec:
  clusterDef: postgresql
  terminationPolicy: Delete
  backup:
    enabled: true
    method: pg-basebackup
    cronExpression: "0 2 * * *"
    retentionPeriod: 7d
    pitrEnabled: true
  componentSpecs:
    - name: postgresql
      serviceVersion: 18.4.0
      replicas: 2
      volumeClaimTemplates:
        - name: data
          spec:
            resources:
              requests: {storage: 10Gi}
