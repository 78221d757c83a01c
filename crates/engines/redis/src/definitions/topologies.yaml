# Sentinels and servers find each other in any order, so no topology has orders.
apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata:
  name: redis
spec:
  topologies:
    - name: standalone
      default: true
      components:
        - {name: redis, compDef: '^redis-\d+'}
    - name: replication
      components:
        - {name: redis, compDef: '^redis-\d+'}
        - {name: redis-sentinel, compDef: '^redis-sentinel-\d+'}
    # No built-in definition runs twemproxy. A Cluster that asks for it is told so, until someone supplies one.
    - name: replication-twemproxy
      components:
        - {name: redis, compDef: '^redis-\d+'}
        - {name: redis-sentinel, compDef: '^redis-sentinel-\d+'}
        - {name: redis-twemproxy, compDef: redis-twemproxy}
    - name: cluster
      shardings:
        - {name: shard, shardingDef: redis-cluster}
---
apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata:
  name: valkey
spec:
  topologies:
    - name: standalone
      default: true
      components:
        - {name: valkey, compDef: '^valkey-\d+'}
    - name: replication
      components:
        - {name: valkey, compDef: valkey-9}
        - {name: valkey-sentinel, compDef: valkey-sentinel-9}
    - name: replication-8
      components:
        - {name: valkey, compDef: valkey-8}
        - {name: valkey-sentinel, compDef: valkey-sentinel-8}
    - name: replication-9
      components:
        - {name: valkey, compDef: valkey-9}
        - {name: valkey-sentinel, compDef: valkey-sentinel-9}
---
apiVersion: apps.kubeblocks.io/v1
kind: ShardingDefinition
metadata:
  name: redis-cluster
spec:
  template: {compDef: redis-cluster-}
  shardsLimit: {minShards: 3, maxShards: 64}
  provisionStrategy: Parallel
  updateStrategy: Parallel
  systemAccounts:
    - {name: default, shared: true}
  tls: {shared: true}
  lifecycleActions:
    # Each call moves slots for a few seconds. A timeout would only cut one short in the middle of a slot.
    shardAdd:
      timeoutSeconds: -1
      exec: {command: [/ashlar/bin/ashlar-agent, driver, add-shard]}
    shardRemove:
      timeoutSeconds: -1
      exec: {command: [/ashlar/bin/ashlar-agent, driver, remove-shard]}
