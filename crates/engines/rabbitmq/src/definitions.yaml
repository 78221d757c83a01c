apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata:
  name: rabbitmq
spec:
  topologies:
    - name: clustermode
      default: true
      components:
        - {name: rabbitmq, compDef: rabbitmq-}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: rabbitmq-config-template
  namespace: ashlar-system
data:
  rabbitmq.conf: |
    cluster_name = {{ .CLUSTER_NAME }}
    cluster_partition_handling = pause_minority
    queue_leader_locator = balanced
    vm_memory_high_watermark.relative = 0.6
    log.console = true
    log.console.use_colors = off
    log.file = false
  enabled_plugins: |
    [rabbitmq_management, rabbitmq_prometheus].
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata:
  name: rabbitmq-1.0.0
  annotations:
    ashlar.dev/reloads-credentials: "true"
    ashlar.dev/reloads-certificates: "true"
    ashlar.dev/tls-needs-stop: "true"
    ashlar.dev/upgrade-paths: |
      {"3.12": ["3.13"], "3.13": ["4.0", "4.1", "4.2"], "4.0": ["4.1", "4.2"], "4.1": ["4.2"], "4.2": ["4.3"], "4.3": []}
spec:
  provider: Ashlar
  description: A RabbitMQ cluster whose quorum queues follow its members.
  agentRevisions:
    - revision: 1
      protections: >-
        plugins that are kept, the check for empty classic queues on a leaving node, the repair of damaged files, and
        the repair of the root user
  serviceKind: rabbitmq
  serviceVersion: 3.13.7
  # After a full stop each node waits for the others, so none may wait for its turn.
  podManagementPolicy: Parallel
  # A new image must not restart a node in place before the others have agreed.
  podUpgradePolicy: ReCreate
  podUpdatePolicy: PreferInPlace
  tls: {volumeName: tls, mountPath: /etc/pki/tls, caFile: ca.crt, certFile: tls.crt, keyFile: tls.key}
  services:
    - name: default
      spec:
        ports:
          - {name: amqp, port: 5672, targetPort: amqp}
          - {name: amqps, port: 5671, targetPort: amqps}
          - {name: management, port: 15672, targetPort: management}
          - {name: management-tls, port: 15671, targetPort: management-tls}
          - {name: web-stomp, port: 15674, targetPort: web-stomp}
  volumes:
    - name: data
  configs:
    - name: config
      template: rabbitmq-config-template
      namespace: ashlar-system
      volumeName: rabbitmq-config
      restartOnFileChange: true
  systemAccounts:
    - name: root
      initAccount: true
      passwordGenerationPolicy: {length: 16, numDigits: 8, numSymbols: 0, letterCase: MixedCases}
    # Not a user: the secret by which the nodes know each other.
    - name: erlang-cookie
      initAccount: true
      passwordGenerationPolicy: {length: 32, numDigits: 8, numSymbols: 0, letterCase: MixedCases}
  vars:
    - name: CLUSTER_NAME
      valueFrom:
        clusterVarRef: {clusterName: Required}
    - name: RABBITMQ_DEFAULT_USER
      valueFrom:
        credentialVarRef: {name: root, username: Required}
    - name: RABBITMQ_DEFAULT_PASS
      valueFrom:
        credentialVarRef: {name: root, password: Required}
    - name: ERLANG_COOKIE
      valueFrom:
        credentialVarRef: {name: erlang-cookie, password: Required}
    - name: HEADLESS_SERVICE
      valueFrom:
        serviceVarRef: {name: headless, host: Required}
    - name: TLS_ENABLED
      valueFrom:
        tlsVarRef: {enabled: Optional}
    # Every Erlang program in the pod reads this, so `rabbitmqctl` speaks TLS to the node too.
    - name: ERL_AFLAGS
      expression: '{{ if index . "TLS_ENABLED" }}-proto_dist inet_tls -ssl_dist_optfile /tmp/rabbitmq/peers.config{{ end }}'
  lifecycleActions:
    postProvision:
      exec:
        command: [/ashlar/bin/ashlar-agent, driver, found]
    switchover:
      timeoutSeconds: 120
      exec:
        command: [/ashlar/bin/ashlar-agent, driver, permit-stop]
    memberJoin:
      exec:
        command: [/ashlar/bin/ashlar-agent, driver, join]
    memberLeave:
      timeoutSeconds: 300
      exec:
        command: [/ashlar/bin/ashlar-agent, driver, leave]
        targetPodSelector: Any
  runtime:
    automountServiceAccountToken: false
    # A Service named `rabbitmq` would otherwise set variables that the broker takes for its own.
    enableServiceLinks: false
    terminationGracePeriodSeconds: 60
    securityContext:
      runAsNonRoot: true
      runAsUser: 999
      runAsGroup: 999
      fsGroup: 999
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: rabbitmq
        image: docker.io/library/rabbitmq:3.13.7-management
        command: [/ashlar/bin/ashlar-agent, run, rabbitmq]
        env:
          - name: POD_NAME
            valueFrom:
              fieldRef: {fieldPath: metadata.name}
          - name: POD_NAMESPACE
            valueFrom:
              fieldRef: {fieldPath: metadata.namespace}
          # Without a limit, these two are what the node can give.
          - name: MEMORY_LIMIT
            valueFrom:
              resourceFieldRef: {resource: limits.memory, divisor: "1"}
          - name: CPU_LIMIT
            valueFrom:
              resourceFieldRef: {resource: limits.cpu, divisor: "1"}
          # The rest is set here, not by the driver, so that `kubectl exec ... rabbitmqctl` works.
          - {name: RABBITMQ_NODENAME, value: "rabbit@$(POD_NAME).$(HEADLESS_SERVICE).$(POD_NAMESPACE)"}
          - {name: RABBITMQ_USE_LONGNAME, value: "true"}
          - {name: RABBITMQ_MNESIA_BASE, value: /var/lib/rabbitmq/mnesia}
          - {name: RABBITMQ_ENABLED_PLUGINS_FILE, value: /tmp/rabbitmq/enabled_plugins}
          - {name: RABBITMQ_CTL_ERL_ARGS, value: "+S 1:1 +Q 1024 +sbwt none +sbwtdcpu none +sbwtdio none"}
          - {name: HOME, value: /tmp/rabbitmq}
        ports:
          - {name: epmd, containerPort: 4369}
          - {name: amqp, containerPort: 5672}
          - {name: amqps, containerPort: 5671}
          - {name: management, containerPort: 15672}
          - {name: management-tls, containerPort: 15671}
          - {name: web-stomp, containerPort: 15674}
          - {name: communication, containerPort: 25672}
          - {name: prometheus, containerPort: 15692}
        readinessProbe:
          httpGet: {path: /ready, port: ashlar-health}
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 2
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: data, mountPath: /var/lib/rabbitmq}
          - {name: rabbitmq-config, mountPath: /etc/rabbitmq}
          - {name: scratch, mountPath: /tmp}
    volumes:
      - {name: scratch, emptyDir: {}}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentVersion
metadata:
  name: rabbitmq
spec:
  compatibilityRules:
    - compDefs: [rabbitmq-1.0.0]
      releases: [3.12.14, 3.13.7, 4.0.9, 4.1.6, 4.2.1, 4.3.1]
  releases:
    - {name: 3.12.14, serviceVersion: 3.12.14, images: {rabbitmq: "docker.io/library/rabbitmq:3.12.14-management"}}
    - {name: 3.13.7, serviceVersion: 3.13.7, images: {rabbitmq: "docker.io/library/rabbitmq:3.13.7-management"}}
    - {name: 4.0.9, serviceVersion: 4.0.9, images: {rabbitmq: "docker.io/library/rabbitmq:4.0.9-management"}}
    - {name: 4.1.6, serviceVersion: 4.1.6, images: {rabbitmq: "docker.io/library/rabbitmq:4.1.6-management"}}
    - {name: 4.2.1, serviceVersion: 4.2.1, images: {rabbitmq: "docker.io/library/rabbitmq:4.2.1-management"}}
    - {name: 4.3.1, serviceVersion: 4.3.1, images: {rabbitmq: "docker.io/library/rabbitmq:4.3.1-management"}}
