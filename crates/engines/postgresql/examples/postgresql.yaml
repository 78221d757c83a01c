# A primary and two replicas. Each commit waits for one of them.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: pg
spec:
  clusterDef: postgresql
  terminationPolicy: Delete
  componentSpecs:
    - name: postgresql
      serviceVersion: 18.4.0
      replicas: 3
      resources:
        requests: {cpu: 250m, memory: 1Gi}
        limits: {cpu: "1", memory: 1Gi}
      volumeClaimTemplates:
        - name: data
          spec:
            resources:
              requests: {storage: 10Gi}
