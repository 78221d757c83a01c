# One Redis server that keeps its data on a volume.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: cache
spec:
  clusterDef: redis
  topology: standalone
  terminationPolicy: Delete # deleting the Cluster deletes its volume
  componentSpecs:
    - name: redis
      replicas: 1
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {cpu: 500m, memory: 256Mi} # Redis's maxmemory follows this limit
      volumeClaimTemplates:
        - name: data
          spec:
            accessModes: [ReadWriteOnce]
            resources:
              requests: {storage: 1Gi}
