# A proxy in front of the single server of redis.yaml. Apply them in any order.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: proxy
spec:
  clusterDef: camellia-redis-proxy
  terminationPolicy: Delete
  componentSpecs:
    - name: camellia-proxy
      replicas: 1
      systemAccounts:
        - name: redis-default
          secretRef: {name: cache-redis-account-default}
      serviceRefs:
        - name: redis
          clusterServiceSelector:
            cluster: cache
            service: {component: redis, service: redis, port: redis}
