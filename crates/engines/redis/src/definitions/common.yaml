# The start of every ComponentDefinition. The file of its kind goes on from the last line, in the container.
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata:
  name: ${definition}
  annotations:
    ashlar.dev/ignored-env: REDIS_ARGS, REDIS_PASSWORD, VALKEY_EXTRA_FLAGS, VALKEY_PASSWORD
    ashlar.dev/memory-parameters: '{"maxmemory": 1}'
    ashlar.dev/metrics-port: "9121"
    ashlar.dev/reloads-credentials: "true"
    ashlar.dev/reloads-certificates: "${reloads}"
    ashlar.dev/tls-needs-stop: "true"
    ashlar.dev/upgrade-paths: '${paths}'
spec:
  provider: ashlar
  serviceVersion: ${version}
  podManagementPolicy: Parallel
  updateStrategy: Serial
  podUpdatePolicy: PreferInPlace
  podUpgradePolicy: ReCreate
  tls: {volumeName: tls, mountPath: /etc/pki/tls, caFile: ca.crt, certFile: tls.crt, keyFile: tls.key}
  volumes:
    - {name: data, needSnapshot: true}
  systemAccounts:
    - name: default
      initAccount: true
      passwordConfig: {length: 24, numDigits: 6}
  runtime:
    terminationGracePeriodSeconds: 60
    securityContext:
      runAsNonRoot: true
      runAsUser: 999
      runAsGroup: 999
      fsGroup: 999
      fsGroupChangePolicy: OnRootMismatch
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
      - name: ${container}
        image: ${image}:${version}
        command: [/ashlar/bin/ashlar-agent, run, ${container}]
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        readinessProbe:
          httpGet: {path: /ready, port: ashlar-health}
          periodSeconds: 2
          timeoutSeconds: 3
        env:
          - name: REDIS_MEMORY_LIMIT
            valueFrom:
              resourceFieldRef: {resource: limits.memory}
