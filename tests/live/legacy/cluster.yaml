# A PostgreSQL as KubeBlocks 0.8 took it.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata:
  name: old
  labels:
    clusterdefinition.kubeblocks.io/name: postgresql
spec:
  clusterDefinitionRef: postgresql
  clusterVersionRef: postgresql-18.4.0 # the version
  terminationPolicy: Halt
  affinity:
    podAntiAffinity: Preferred
    topologyKeys: [kubernetes.io/hostname]
  tolerations:
    - {key: databases, operator: Exists}
  componentSpecs:
    # The only component.
    - componentDefRef: postgresql
      name: postgresql
      monitor: false
      serviceAccountName: kb-old
      switchPolicy:
        type: Noop
      replicas: 1
      volumeClaimTemplates:
        - name: data
          spec:
            resources:
              requests: {storage: 1Gi}
