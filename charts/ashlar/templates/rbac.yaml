{{- $namespace := toJson .Release.Namespace }}
{{- $clusters := has "clusters" .Values.controllers }}
{{- $topology := has "topology" .Values.controllers -}}
# Everything that the operator may do. The rules between BEGIN and END follow from the controllers' registrations, and
# `UPDATE_EXPECT=1 cargo test -p ashlar-planner` rewrites them.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ashlar-operator
  namespace: {{ $namespace }}
  labels: {ashlar.dev/part: operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ashlar-operator
  labels: {ashlar.dev/part: operator}
rules:
  # To notice when a kind that is not installed comes.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  {{- if $clusters }}
  # BEGIN clusters, cluster-wide
  - apiGroups: [""]
    resources:
      - persistentvolumes
    verbs: [get, list, patch, watch]
  - apiGroups: [""]
    resources:
      - nodes
    verbs: [get, list, watch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - clusterdefinitions
      - componentdefinitions
      - componentversions
      - shardingdefinitions
      - sidecardefinitions
    verbs: [get, list, patch, watch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - clusterdefinitions/status
      - componentdefinitions/status
      - componentversions/status
      - shardingdefinitions/status
      - sidecardefinitions/status
    verbs: [patch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - clusterdefinitions/finalizers
      - componentdefinitions/finalizers
      - componentversions/finalizers
      - shardingdefinitions/finalizers
      - sidecardefinitions/finalizers
    verbs: [update]
  - apiGroups: ["dataprotection.kubeblocks.io"]
    resources:
      - actionsets
      - backuppolicytemplates
      - backuprepos
      - storageproviders
    verbs: [get, list, patch, watch]
  - apiGroups: ["dataprotection.kubeblocks.io"]
    resources:
      - actionsets/status
      - backuppolicytemplates/status
      - backuprepos/status
      - storageproviders/status
    verbs: [patch]
  - apiGroups: ["dataprotection.kubeblocks.io"]
    resources:
      - actionsets/finalizers
      - backuppolicytemplates/finalizers
      - backuprepos/finalizers
      - storageproviders/finalizers
    verbs: [update]
  - apiGroups: ["operations.kubeblocks.io"]
    resources:
      - opsdefinitions
    verbs: [get, list, patch, watch]
  - apiGroups: ["operations.kubeblocks.io"]
    resources:
      - opsdefinitions/status
    verbs: [patch]
  - apiGroups: ["operations.kubeblocks.io"]
    resources:
      - opsdefinitions/finalizers
    verbs: [update]
  - apiGroups: ["parameters.kubeblocks.io"]
    resources:
      - paramconfigrenderers
      - parametersdefinitions
    verbs: [get, list, patch, watch]
  - apiGroups: ["parameters.kubeblocks.io"]
    resources:
      - paramconfigrenderers/status
      - parametersdefinitions/status
    verbs: [patch]
  - apiGroups: ["parameters.kubeblocks.io"]
    resources:
      - paramconfigrenderers/finalizers
      - parametersdefinitions/finalizers
    verbs: [update]
  - apiGroups: ["rbac.authorization.k8s.io"]
    resources:
      - clusterroles
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["snapshot.storage.k8s.io"]
    resources:
      - volumesnapshotclasses
    verbs: [get, list, watch]
  - apiGroups: ["storage.k8s.io"]
    resources:
      - storageclasses
    verbs: [get, list, watch]
  # END
  {{- if .Values.addOnRoles }}
  # A definition's policyRules become a ClusterRole, which may grant what the operator itself lacks.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    verbs: [bind, escalate]
  {{- end }}
  {{- end }}
  # Those about objects outside any namespace go to `default`.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
{{- if .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ashlar-operator-namespaced
  labels: {ashlar.dev/part: operator}
rules:
{{- end }}
  {{- if $clusters }}
  # BEGIN clusters, namespaced
  - apiGroups: [""]
    resources:
      - configmaps
      - persistentvolumeclaims
      - pods
      - secrets
      - serviceaccounts
      - services
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: [""]
    resources:
      - pods/resize
    verbs: [patch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - clusters
      - components
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - legacyopsrequests
    verbs: [delete, get, list, patch, watch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - rollouts
      - servicedescriptors
    verbs: [get, list, patch, watch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - clusters/status
      - components/status
      - legacyopsrequests/status
      - rollouts/status
      - servicedescriptors/status
    verbs: [patch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - clusters/finalizers
      - components/finalizers
      - legacyopsrequests/finalizers
      - rollouts/finalizers
      - servicedescriptors/finalizers
    verbs: [update]
  - apiGroups: ["ashlar.dev"]
    resources:
      - databases
      - databaseusers
    verbs: [get, list, patch, watch]
  - apiGroups: ["ashlar.dev"]
    resources:
      - databases/status
      - databaseusers/status
    verbs: [patch]
  - apiGroups: ["ashlar.dev"]
    resources:
      - databases/finalizers
      - databaseusers/finalizers
    verbs: [update]
  - apiGroups: ["dataprotection.kubeblocks.io"]
    resources:
      - backuppolicies
      - backups
      - backupschedules
      - restores
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["dataprotection.kubeblocks.io"]
    resources:
      - backuppolicies/status
      - backups/status
      - backupschedules/status
      - restores/status
    verbs: [patch]
  - apiGroups: ["dataprotection.kubeblocks.io"]
    resources:
      - backuppolicies/finalizers
      - backups/finalizers
      - backupschedules/finalizers
      - restores/finalizers
    verbs: [update]
  - apiGroups: ["discovery.k8s.io"]
    resources:
      - endpointslices
    verbs: [get, list, watch]
  - apiGroups: ["operations.kubeblocks.io"]
    resources:
      - opsrequests
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["operations.kubeblocks.io"]
    resources:
      - opsrequests/status
    verbs: [patch]
  - apiGroups: ["operations.kubeblocks.io"]
    resources:
      - opsrequests/finalizers
    verbs: [update]
  - apiGroups: ["parameters.kubeblocks.io"]
    resources:
      - componentparameters
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["parameters.kubeblocks.io"]
    resources:
      - parameters
    verbs: [get, list, patch, watch]
  - apiGroups: ["parameters.kubeblocks.io"]
    resources:
      - componentparameters/status
      - parameters/status
    verbs: [patch]
  - apiGroups: ["parameters.kubeblocks.io"]
    resources:
      - componentparameters/finalizers
      - parameters/finalizers
    verbs: [update]
  - apiGroups: ["policy"]
    resources:
      - poddisruptionbudgets
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["rabbitmq.com"]
    resources:
      - rabbitmqclusters
    verbs: [get, list, patch, watch]
  - apiGroups: ["rabbitmq.com"]
    resources:
      - rabbitmqclusters/status
    verbs: [patch]
  - apiGroups: ["rabbitmq.com"]
    resources:
      - rabbitmqclusters/finalizers
    verbs: [update]
  - apiGroups: ["rbac.authorization.k8s.io"]
    resources:
      - rolebindings
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["snapshot.storage.k8s.io"]
    resources:
      - volumesnapshots
    verbs: [create, delete, get, list, watch]
  - apiGroups: ["workloads.kubeblocks.io"]
    resources:
      - instancesets
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["workloads.kubeblocks.io"]
    resources:
      - instancesets/status
    verbs: [patch]
  - apiGroups: ["workloads.kubeblocks.io"]
    resources:
      - instancesets/finalizers
    verbs: [update]
  # END
  {{- else }}
  # BEGIN topology, shared with clusters
  - apiGroups: [""]
    resources:
      - secrets
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: [""]
    resources:
      - configmaps
      - services
    verbs: [get, list, watch]
  - apiGroups: ["apps.kubeblocks.io"]
    resources:
      - clusters
    verbs: [get, list, watch]
  - apiGroups: ["rabbitmq.com"]
    resources:
      - rabbitmqclusters
    verbs: [get, list, watch]
  # END
  {{- end }}
  {{- if $topology }}
  # BEGIN topology
  - apiGroups: ["rabbitmq.com"]
    resources:
      - bindings
      - exchanges
      - queues
    verbs: [create, get, list, patch, watch]
  - apiGroups: ["rabbitmq.com"]
    resources:
      - federations
      - operatorpolicies
      - permissions
      - policies
      - schemareplications
      - shovels
      - superstreams
      - topicpermissions
      - users
      - vhosts
    verbs: [get, list, patch, watch]
  - apiGroups: ["rabbitmq.com"]
    resources:
      - bindings/status
      - exchanges/status
      - federations/status
      - operatorpolicies/status
      - permissions/status
      - policies/status
      - queues/status
      - schemareplications/status
      - shovels/status
      - superstreams/status
      - topicpermissions/status
      - users/status
      - vhosts/status
    verbs: [patch]
  - apiGroups: ["rabbitmq.com"]
    resources:
      - bindings/finalizers
      - exchanges/finalizers
      - federations/finalizers
      - operatorpolicies/finalizers
      - permissions/finalizers
      - policies/finalizers
      - queues/finalizers
      - schemareplications/finalizers
      - shovels/finalizers
      - superstreams/finalizers
      - topicpermissions/finalizers
      - users/finalizers
      - vhosts/finalizers
    verbs: [update]
  # END
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ashlar-operator
  labels: {ashlar.dev/part: operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ashlar-operator}
subjects:
  - {kind: ServiceAccount, name: ashlar-operator, namespace: {{ $namespace }} }
{{- if .Values.watchNamespaces }}
{{- range append .Values.watchNamespaces .Release.Namespace | uniq }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ashlar-operator
  namespace: {{ toJson . }}
  labels: {ashlar.dev/part: operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ashlar-operator-namespaced}
subjects:
  - {kind: ServiceAccount, name: ashlar-operator, namespace: {{ $namespace }} }
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ashlar-leader-election
  namespace: {{ $namespace }}
  labels: {ashlar.dev/part: operator}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ashlar-leader-election
  namespace: {{ $namespace }}
  labels: {ashlar.dev/part: operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ashlar-leader-election}
subjects:
  - {kind: ServiceAccount, name: ashlar-operator, namespace: {{ $namespace }} }
