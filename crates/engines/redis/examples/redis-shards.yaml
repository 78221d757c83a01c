# A Redis Cluster of three shards, each a primary and a replica. It has no volumes, so it suits a cache.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: sharded
spec:
  clusterDef: redis
  topology: cluster
  terminationPolicy: Delete
  services:
    - name: replicas # the Service sharded-replicas
      serviceName: replicas
      componentSelector: shard
      roleSelector: secondary
      spec:
        ports:
          - {name: redis-cluster, port: 6379, targetPort: redis-cluster}
  shardings:
    - name: shard
      shards: 3
      template:
        name: redis
        serviceVersion: 8.4.0
        replicas: 2
