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
  # END
  {{- else }}
  # BEGIN topology, shared with clusters
  # END
  {{- end }}
  {{- if $topology }}
  # BEGIN topology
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
