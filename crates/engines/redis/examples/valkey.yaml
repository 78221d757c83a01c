# A Valkey primary and a replica, with three Sentinels that promote the replica when the primary fails.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: store
spec:
  clusterDef: valkey
  topology: replication
  terminationPolicy: Delete # deleting the Cluster deletes its volumes
  componentSpecs:
    - name: valkey
      replicas: 2
      resources:
        limits: {memory: 256Mi}
      volumeClaimTemplates:
        - name: data
          spec:
            accessModes: [ReadWriteOnce]
            resources:
              requests: {storage: 1Gi}
    - name: valkey-sentinel
      replicas: 3
