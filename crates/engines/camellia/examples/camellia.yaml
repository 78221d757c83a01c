# A proxy in front of redis-shards.yaml, for clients that know nothing of shards. Apply them in any order.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: front
spec:
  clusterDef: camellia-redis-proxy
  terminationPolicy: Delete
  componentSpecs:
    - name: camellia-proxy
      replicas: 2
      systemAccounts:
        - name: redis-default
          secretRef: {name: sharded-shard-default}
      serviceRefs:
        - name: redis
          clusterServiceSelector:
            cluster: sharded
            service: {service: replicas, port: redis-cluster}
