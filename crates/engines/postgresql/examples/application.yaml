# PostgreSQL behind a pooler, with a database for an application and a login that can only read it.
# The Secrets are shop-credentials and reports-credentials.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: apps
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
    - name: pooler
      replicas: 2
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 128Mi}
---
apiVersion: ashlar.dev/v1alpha1
kind: Database
metadata:
  name: shop
spec:
  clusterRef: {name: apps}
  pooled: true
---
apiVersion: ashlar.dev/v1alpha1
kind: DatabaseUser
metadata:
  name: reports
spec:
  clusterRef: {name: apps}
  access:
    - {database: shop, level: ReadOnly}
  limits: {connections: 5}
  rotation: {interval: 90d}
