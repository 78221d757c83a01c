apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata:
  name: camellia-redis-proxy
spec:
  topologies:
    - name: cluster
      default: true
      components:
        - {name: camellia-proxy, compDef: camellia-redis-proxy}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata:
  name: camellia-redis-proxy-1.0.0
  annotations:
    ashlar.dev/metrics-port: "9121"
spec:
  provider: Ashlar
  description: A proxy that makes any Redis look like a single server.
  serviceKind: camellia-redis-proxy
  serviceVersion: 1.4.0
  podManagementPolicy: Parallel
  podUpgradePolicy: ReCreate
  services:
    - name: proxy
      serviceName: proxy
      spec:
        ports:
          - {name: redis-proxy, port: 6380, targetPort: redis-proxy}
  systemAccounts:
    # What clients give the proxy, and what the proxy gives Redis unless the reference has a login of its own.
    - name: redis-default
      initAccount: true
      passwordConfig: {length: 24, numDigits: 6}
  serviceRefDeclarations:
    - name: redis
      serviceRefDeclarationSpecs:
        - {serviceKind: redis, serviceVersion: ".*"}
        - {serviceKind: redis-cluster, serviceVersion: ".*"}
        - {serviceKind: redis-sentinel, serviceVersion: ".*"}
        - {serviceKind: valkey, serviceVersion: ".*"}
  vars:
    - name: REDIS_DEFAULT_PASSWORD
      valueFrom: {credentialVarRef: {name: redis-default, password: Required}}
    - name: BACKEND_ENDPOINT
      valueFrom: {serviceRefVarRef: {name: redis, endpoint: Optional}}
    - name: BACKEND_HOST
      valueFrom: {serviceRefVarRef: {name: redis, host: Optional}}
    - name: BACKEND_PORT
      valueFrom: {serviceRefVarRef: {name: redis, port: Optional}}
    - name: BACKEND_USER
      valueFrom: {serviceRefVarRef: {name: redis, username: Optional}}
    - name: BACKEND_PASSWORD
      valueFrom: {serviceRefVarRef: {name: redis, password: Optional}}
  runtime:
    automountServiceAccountToken: false
    enableServiceLinks: false
    securityContext:
      runAsNonRoot: true
      runAsUser: 1000
      runAsGroup: 1000
      fsGroup: 1000
      seccompProfile: {type: RuntimeDefault}
    affinity:
      podAntiAffinity:
        preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/managed-by: kubeblocks}
              matchLabelKeys: [app.kubernetes.io/instance, apps.kubeblocks.io/component-name]
    containers:
      - name: camellia-redis-proxy
        image: ashlar.local/camellia-redis-proxy:1.4.0
        command: [/ashlar/bin/ashlar-agent, run, camellia-redis-proxy]
        ports:
          - {name: redis-proxy, containerPort: 6380}
        readinessProbe:
          httpGet: {path: /ready, port: ashlar-health}
          periodSeconds: 2
          timeoutSeconds: 3
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: scratch, mountPath: /tmp}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentVersion
metadata:
  name: camellia-redis-proxy
spec:
  compatibilityRules:
    - compDefs: [camellia-redis-proxy-1.0.0]
      releases: [1.4.0]
  releases:
    - {name: 1.4.0, serviceVersion: 1.4.0, images: {camellia-redis-proxy: "ashlar.local/camellia-redis-proxy:1.4.0"}}
