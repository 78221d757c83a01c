# An engine with an account, a config template, a Service and a volume. No pod has to answer for it.
apiVersion: v1
kind: ConfigMap
metadata: {name: store-config, namespace: default}
data:
  store.conf: |
    port 7000
    name {{ .COMPONENT }}
    replicas {{ .REPLICAS }}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: store}
spec:
  serviceKind: store
  serviceVersion: 1.0.0
  podManagementPolicy: Parallel
  systemAccounts: [{name: admin, initAccount: true, passwordConfig: {length: 16}}]
  configs: [{name: config, template: store-config, namespace: default, volumeName: config}]
  services: [{name: client, serviceName: client, spec: {ports: [{name: store, port: 7000, targetPort: store}]}}]
  volumes: [{name: data}]
  vars:
    - {name: COMPONENT, valueFrom: {componentVarRef: {componentName: Required}}}
    - {name: REPLICAS, valueFrom: {componentVarRef: {replicas: Required}}}
    - {name: PASSWORD, valueFrom: {credentialVarRef: {name: admin, password: Required}}}
  runtime:
    containers:
      - name: store
        image: local/pause:1
        ports: [{name: store, containerPort: 7000}]
        volumeMounts: [{name: data, mountPath: /data}, {name: config, mountPath: /etc/store}]
