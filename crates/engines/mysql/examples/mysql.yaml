# A primary and two replicas. Each commit waits for one of them.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: my
spec:
  clusterDef: mysql
  terminationPolicy: Delete
  componentSpecs:
    - name: mysql
      serviceVersion: 8.4.2
      replicas: 3
      resources:
        requests: {cpu: 250m, memory: 1Gi}
        limits: {cpu: "1", memory: 1Gi}
      volumeClaimTemplates:
        - name: data
          spec:
            resources:
              requests: {storage: 10Gi}
