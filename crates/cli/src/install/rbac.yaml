# Everything that the operator may do.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ashlar-operator
  namespace: ashlar-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ashlar-operator
rules:
  - apiGroups: [apps.kubeblocks.io]
    resources:
      - clusters
      - clusterdefinitions
      - componentdefinitions
      - componentversions
      - servicedescriptors
      - shardingdefinitions
    verbs: [get, list, watch, patch]
  # Clusters only for a Restore request, and to prove a backup.
  - apiGroups: [apps.kubeblocks.io]
    resources: [clusters, components]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps.kubeblocks.io]
    resources:
      - clusters/status
      - clusterdefinitions/status
      - components/status
      - componentdefinitions/status
      - componentversions/status
      - servicedescriptors/status
      - shardingdefinitions/status
    verbs: [patch]
  # An owner reference that blocks its owner's deletion needs this.
  - apiGroups: [apps.kubeblocks.io]
    resources:
      - clusters/finalizers
      - clusterdefinitions/finalizers
      - components/finalizers
      - componentdefinitions/finalizers
      - componentversions/finalizers
      - servicedescriptors/finalizers
      - shardingdefinitions/finalizers
    verbs: [update]
  - apiGroups: [workloads.kubeblocks.io]
    resources: [instancesets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [workloads.kubeblocks.io]
    resources: [instancesets/status]
    verbs: [patch]
  - apiGroups: [workloads.kubeblocks.io]
    resources: [instancesets/finalizers]
    verbs: [update]
  - apiGroups: [operations.kubeblocks.io]
    resources: [opsrequests]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [operations.kubeblocks.io]
    resources: [opsdefinitions]
    verbs: [list, watch]
  - apiGroups: [operations.kubeblocks.io]
    resources: [opsdefinitions/status, opsrequests/status]
    verbs: [patch]
  - apiGroups: [operations.kubeblocks.io]
    resources: [opsrequests/finalizers]
    verbs: [update]
  - apiGroups: [dataprotection.kubeblocks.io]
    resources: [actionsets, backuppolicytemplates, storageproviders]
    verbs: [list, watch]
  - apiGroups: [dataprotection.kubeblocks.io]
    resources: [backuprepos]
    verbs: [list, watch, patch]
  - apiGroups: [dataprotection.kubeblocks.io]
    resources: [backuppolicies, backups, backupschedules, restores]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [dataprotection.kubeblocks.io]
    resources:
      - actionsets/status
      - backuppolicies/status
      - backuppolicytemplates/status
      - backuprepos/status
      - backups/status
      - backupschedules/status
      - restores/status
      - storageproviders/status
    verbs: [patch]
  - apiGroups: [dataprotection.kubeblocks.io]
    resources: [backuprepos/finalizers, backups/finalizers, restores/finalizers]
    verbs: [update]
  - apiGroups: [parameters.kubeblocks.io]
    resources: [paramconfigrenderers, parameters, parametersdefinitions]
    verbs: [list, watch]
  - apiGroups: [parameters.kubeblocks.io]
    resources: [componentparameters]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [parameters.kubeblocks.io]
    resources:
      - componentparameters/status
      - paramconfigrenderers/status
      - parameters/status
      - parametersdefinitions/status
    verbs: [patch]
  - apiGroups: [rabbitmq.com]
    resources:
      - bindings
      - exchanges
      - federations
      - operatorpolicies
      - permissions
      - policies
      - queues
      - schemareplications
      - shovels
      - superstreams
      - topicpermissions
      - users
      - vhosts
    verbs: [get, list, watch, patch]
  - apiGroups: [rabbitmq.com]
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
  # The children of a SuperStream.
  - apiGroups: [rabbitmq.com]
    resources: [bindings, exchanges, queues]
    verbs: [create]
  - apiGroups: [rabbitmq.com]
    resources: [superstreams/finalizers]
    verbs: [update]
  - apiGroups: [rabbitmq.com]
    resources: [rabbitmqclusters]
    verbs: [list, watch]
  # To notice when a kind that is not installed comes.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims, pods, secrets, serviceaccounts, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [get, list, watch, create, patch, delete]
  # A definition's policyRules become a ClusterRole, and may grant what the operator itself lacks.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    verbs: [get, list, watch, create, patch, delete, bind, escalate]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ashlar-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ashlar-operator}
subjects:
  - {kind: ServiceAccount, name: ashlar-operator, namespace: ashlar-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ashlar-leader-election
  namespace: ashlar-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ashlar-leader-election
  namespace: ashlar-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ashlar-leader-election}
subjects:
  - {kind: ServiceAccount, name: ashlar-operator, namespace: ashlar-system}
