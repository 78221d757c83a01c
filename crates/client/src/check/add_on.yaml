# Habits of upstream's add-ons that must not hold up a Cluster.
apiVersion: v1
kind: ConfigMap
metadata: {name: server}
data: {server.conf: "port = 1\n"}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: pooler}
data: {pooler.conf: "size = 1\n"}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: own-1}
spec:
  roles: [{name: leader, updatePriority: 2}, {name: follower, updatePriority: 1}]
  lifecycleActions: {roleProbe: {exec: {command: [role]}}}
  # It needs the role of a pod that needs the var.
  vars: [{name: LEADER, valueFrom: {componentVarRef: {podNamesForRole: {option: Required, role: leader}}}}]
  configs:
    - {name: server, template: server, volumeName: server, externalManaged: true}
    - {name: pooler, template: pooler, volumeName: pooler, externalManaged: true}
  runtime: {containers: [{name: server}]}
---
# The prefixes below take this one in too, and it is the later by name.
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: own-router}
spec: {runtime: {containers: [{name: router}]}}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentVersion
metadata: {name: own}
spec:
  compatibilityRules: [{compDefs: [own], releases: [first]}]
  releases: [{name: first, serviceVersion: 1.0.0, images: {server: "server:1"}}]
---
# It does not say which config holds which file.
apiVersion: parameters.kubeblocks.io/v1alpha1
kind: ParamConfigRenderer
metadata: {name: own}
spec:
  componentDef: own-1
  configs:
    - {name: server.conf, fileFormatConfig: {format: properties}}
    - {name: pooler.conf, fileFormatConfig: {format: properties}}
---
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata: {name: db}
spec:
  terminationPolicy: Delete
  componentSpecs: [{name: main, componentDef: own, serviceVersion: 1.0.0, replicas: 1}]
