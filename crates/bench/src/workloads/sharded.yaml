# An engine whose shards know each other's pods, as Redis Cluster's do.
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: sharded}
spec:
  serviceVersion: 1.0.0
  podManagementPolicy: Parallel
  vars:
    - name: PEERS
      valueFrom:
        componentVarRef:
          compDef: sharded
          podFQDNs: Required
          multipleClusterObjectOption: {strategy: combined, requireAllComponentObjects: true}
  runtime:
    containers: [{name: engine, image: 'local/pause:1'}]
