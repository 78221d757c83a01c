        ports:
          - {name: ${container}, containerPort: 26379}
        volumeMounts:
          - {name: data, mountPath: /data}
          - {name: scratch, mountPath: /run/sentinel}
  description: Sentinels, which promote a replica when the primary fails.
  serviceKind: redis-sentinel
  hostNetwork:
    containerPorts:
      - {container: ${container}, ports: [${container}]}
  services:
    - name: ${container}
      serviceName: ${container}
      spec:
        ports:
          - {name: ${container}, port: 26379, targetPort: ${container}}
    - name: ${service}-advertised
      serviceName: ${service}-advertised
      podService: true
      disableAutoProvision: true
      spec:
        type: NodePort
        publishNotReadyAddresses: true
        ports:
          - {name: sentinel-advertised, port: 26379, targetPort: ${container}}
    - name: ${service}-lb-advertised
      serviceName: ${service}-lb-advertised
      podService: true
      disableAutoProvision: true
      spec:
        type: LoadBalancer
        publishNotReadyAddresses: true
        ports:
          - {name: sentinel-advertised, port: 26379, targetPort: ${container}}
  vars:
