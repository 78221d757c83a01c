        ports:
          - {name: ${engine}, containerPort: 6379}
        volumeMounts:
          - {name: data, mountPath: /data}
          - {name: config, mountPath: /etc/conf}
  description: One primary and any number of replicas, watched by Sentinels if the Cluster has some.
  agentRevisions:
    - revision: 1
      protections: >-
        ACL users that are kept, the repair of passwords and overridden settings, the checks that keep a replica
        without data from leading, the repair of damaged files, and the check that the data fits a smaller limit
  serviceKind: redis
  hostNetwork:
    containerPorts:
      - {container: ${engine}, ports: [${engine}]}
  configs:
    - name: ${engine}-replication-config
      template: ${engine}-config-template-1.0.0
      namespace: ashlar-system
      volumeName: config
      restartOnFileChange: true
      reconfigure:
        exec: {command: [/ashlar/bin/ashlar-agent, driver, reconfigure]}
  services:
    - name: ${engine}
      serviceName: ${engine}
      roleSelector: primary
      spec:
        ports:
          - {name: ${engine}, port: 6379, targetPort: ${engine}}
    - name: ${service}-advertised
      serviceName: ${service}-advertised
      podService: true
      disableAutoProvision: true
      spec:
        type: NodePort
        publishNotReadyAddresses: true
        ports:
          - {name: ${engine}-advertised, port: 6379, targetPort: ${engine}}
    - name: ${service}-lb-advertised
      serviceName: ${service}-lb-advertised
      podService: true
      disableAutoProvision: true
      spec:
        type: LoadBalancer
        publishNotReadyAddresses: true
        ports:
          - {name: ${engine}-advertised, port: 6379, targetPort: ${engine}}
  vars:
    - name: REDIS_COMPONENT_NAME
      valueFrom: {componentVarRef: {componentName: Required}}
    - name: REDIS_POD_FQDN_LIST
      valueFrom: {componentVarRef: {podFQDNs: Required}}
    - name: SENTINEL_POD_FQDN_LIST
      valueFrom: {componentVarRef: {compDef: ${engine}-sentinel-, optional: true, podFQDNs: Optional}}
    - name: SENTINEL_TLS_ENABLED
      valueFrom: {tlsVarRef: {compDef: ${engine}-sentinel-, optional: true, enabled: Optional}}
    - name: SENTINEL_PASSWORD
      valueFrom:
        credentialVarRef: {compDef: ${engine}-sentinel-, name: default, optional: true, password: Optional}
    - name: SENTINEL_HOST_NETWORK_PORT
      valueFrom:
        hostNetworkVarRef:
          compDef: ${engine}-sentinel-
          optional: true
          container: {name: ${engine}-sentinel, port: {name: ${engine}-sentinel, option: Optional}}
