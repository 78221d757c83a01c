# The start of every ComponentDefinition. The engine's own file goes on from the last line, in the container.
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata:
  name: ${definition}
  annotations:
    ashlar.dev/failover: "true"
    ashlar.dev/ignored-env: ${ignored}
    ashlar.dev/memory-parameters: '${memory}'
    ashlar.dev/metrics-port: "${metrics}"
    ashlar.dev/reloads-credentials: "true"
    ashlar.dev/reloads-certificates: "true"
    ashlar.dev/upgrade-paths: '${paths}'
spec:
  provider: ashlar
  serviceKind: ${engine}
  serviceVersion: ${version}
  podManagementPolicy: Parallel
  updateStrategy: Serial
  podUpdatePolicy: PreferInPlace
  podUpgradePolicy: ReCreate
  available: {withRole: primary}
  tls: {volumeName: tls, mountPath: /etc/pki/tls, caFile: ca.pem, certFile: cert.pem, keyFile: key.pem}
  volumes:
    - {name: data, needSnapshot: true}
  systemAccounts: ${accounts}
  roles:
    - {name: primary, updatePriority: 2, isExclusive: true}
    - {name: secondary, updatePriority: 1}
  lifecycleActions:
    # The driver reports a new role at once; the period is only a backstop.
    roleProbe:
      periodSeconds: 30
      exec: {command: [/ashlar/bin/ashlar-agent, driver, role]}
    switchover:
      timeoutSeconds: 300
      exec: {command: [/ashlar/bin/ashlar-agent, driver, switchover]}
    accountProvision:
      targetPodSelector: Role
      matchingKey: primary
      exec: {command: [/ashlar/bin/ashlar-agent, driver, account]}
  runtime:
    automountServiceAccountToken: false
    # A Service's variables could be taken for the engine's own.
    enableServiceLinks: false
    terminationGracePeriodSeconds: 70
    securityContext:
      runAsNonRoot: true
      runAsUser: 999
      runAsGroup: 999
      fsGroup: 999
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: ${engine}
        image: ${image}
        command: [/ashlar/bin/ashlar-agent, run, ${engine}]
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        # Roles steer clients. Readiness must not flicker on a busy primary, so it is slow to fail.
        readinessProbe:
          httpGet: {path: /ready, port: ashlar-health}
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 3
