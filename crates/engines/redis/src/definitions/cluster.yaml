        ports:
          - {name: redis-cluster, containerPort: 6379}
          - {name: cluster-bus, containerPort: 16379}
        volumeMounts:
          - {name: data, mountPath: /data}
          - {name: config, mountPath: /etc/conf}
  description: One shard of a Redis Cluster.
  agentRevisions:
    - revision: 1
      protections: >-
        ACL users that are kept, the repair of passwords and overridden settings, the checks that keep a replica
        without data from leading, the repair of damaged files, and the check that the data fits a smaller limit or
        fewer shards
  serviceKind: redis-cluster
  hostNetwork:
    containerPorts:
      - {container: redis-cluster, ports: [redis-cluster, cluster-bus]}
  configs:
    - name: redis-cluster-config
      template: redis-cluster-config-template-1.0.0
      namespace: ashlar-system
      volumeName: config
      restartOnFileChange: true
      reconfigure:
        exec: {command: [/ashlar/bin/ashlar-agent, driver, reconfigure]}
  services:
    - name: ${service}-advertised
      serviceName: ${service}-advertised
      podService: true
      disableAutoProvision: true
      spec:
        type: NodePort
        publishNotReadyAddresses: true
        ports:
          - {name: redis-advertised, port: 6379, targetPort: redis-cluster}
          - {name: advertised-bus, port: 16379, targetPort: cluster-bus}
    - name: ${service}-lb-advertised
      serviceName: ${service}-lb-advertised
      podService: true
      disableAutoProvision: true
      spec:
        type: LoadBalancer
        publishNotReadyAddresses: true
        ports:
          - {name: redis-advertised, port: 6379, targetPort: redis-cluster}
          - {name: advertised-bus, port: 16379, targetPort: cluster-bus}
  vars:
    # Slots that no listed pod serves are handed out again, so the list must never leave out a shard.
    - name: ALL_SHARDS_POD_FQDN_LIST
      valueFrom:
        componentVarRef:
          compDef: redis-cluster-
          podFQDNs: Required
          multipleClusterObjectOption:
            strategy: combined
            requireAllComponentObjects: true
            combinedOption: {flattenFormat: {delimiter: ";", keyValueDelimiter: "@"}}
    - name: ALL_SHARDS_HOST_NETWORK_PORT
      valueFrom:
        hostNetworkVarRef:
          compDef: redis-cluster-
          optional: true
          container: {name: redis-cluster, port: {name: redis-cluster, option: Optional}}
          multipleClusterObjectOption:
            strategy: combined
            combinedOption: {flattenFormat: {delimiter: ";", keyValueDelimiter: "@"}}
    - name: REDIS_HOST_NETWORK_BUS_PORT
      valueFrom:
        hostNetworkVarRef:
          optional: true
          container: {name: redis-cluster, port: {name: cluster-bus, option: Optional}}
    - name: ADVERTISED_BUS_PORTS
      valueFrom:
        serviceVarRef: {name: redis-advertised, optional: true, port: {name: advertised-bus, option: Optional}}
    - name: LB_ADVERTISED_BUS_PORTS
      valueFrom:
        serviceVarRef: {name: redis-lb-advertised, optional: true, port: {name: advertised-bus, option: Optional}}
