# An engine as a user would write it: a web server that answers with its pod's name, and shell commands as actions.
apiVersion: v1
kind: ConfigMap
metadata: {name: store-config}
data:
  store.conf: |
    peers {{ .PODS | replace "," " " }}
    cache {{ div .MEMORY 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: store-scripts}
data:
  report: |
    #!/bin/sh
    wget -q -T 10 -O /dev/null --post-data "$*" http://journal/cgi-bin/report && exit
    echo "the journal refused $1" >&2
    exit 1
  start: |
    #!/bin/sh
    trap exit TERM
    hostname >/data/index.html
    until /scripts/report start "$(hostname)"; do sleep 1; done
    httpd -f -p {{ .PORT }} -h /data &
    wait
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: __NS__-store}
spec:
  serviceKind: store
  serviceVersion: 1.0.0
  podManagementPolicy: Parallel
  roles:
    - {name: primary, updatePriority: 2, isExclusive: true}
    - {name: secondary, updatePriority: 1}
  services:
    - {name: write, serviceName: write, roleSelector: primary, spec: {ports: [{name: http, port: 80, targetPort: http}]}}
    - {name: read, serviceName: read, roleSelector: secondary, spec: {ports: [{name: http, port: 80, targetPort: http}]}}
  systemAccounts:
    - {name: admin, initAccount: true}
    - name: reader
      statement: {create: grant-read}
      passwordGenerationPolicy: {length: 20}
  configs: [{name: config, template: store-config, namespace: __NS__, volumeName: config}]
  scripts: [{name: scripts, template: store-scripts, namespace: __NS__, volumeName: scripts, defaultMode: 0555}]
  volumes: [{name: data}]
  policyRules: [{apiGroups: [""], resources: [pods], verbs: [get]}]
  vars:
    - {name: PORT, value: "8080"}
    - {name: COMPONENT, valueFrom: {componentVarRef: {componentName: Required}}}
    - {name: PODS, valueFrom: {componentVarRef: {podNames: Required}}}
    - {name: MEMORY, valueFrom: {resourceVarRef: {memoryLimit: Required}}}
    - {name: WRITE_HOST, valueFrom: {serviceVarRef: {name: write, host: Required}}}
    - {name: PASSWORD, valueFrom: {credentialVarRef: {name: admin, password: Required}}}
    - {name: URL, value: "store://admin:$(PASSWORD)@$(WRITE_HOST)"}
    - {name: LAST_POD, expression: '{{ .PODS | splitList "," | last }}'}
  lifecycleActions:
    roleProbe:
      periodSeconds: 1
      timeoutSeconds: 10
      exec:
        container: store
        command:
          - sh
          - -ec
          - |
            primary=$(wget -q -O - http://journal/primary)
            if [ "$primary" = "$(hostname)" ]; then echo primary; else echo secondary; fi
    switchover:
      exec:
        command:
          - sh
          - -ec
          - |
            /scripts/report switchover "$KB_SWITCHOVER_CURRENT_NAME" "$KB_SWITCHOVER_ROLE"
            [ "$KB_SWITCHOVER_ROLE" = primary ] || exit 0
            for pod in $(echo "$PODS" | tr , ' '); do
              [ "$pod" = "$KB_SWITCHOVER_CURRENT_NAME" ] || exec /scripts/report promote "$pod"
            done
    memberJoin:
      exec: {command: [sh, -c, '/scripts/report join "$KB_JOIN_MEMBER_POD_NAME"']}
    memberLeave:
      exec: {command: [sh, -c, '/scripts/report leave "$KB_LEAVE_MEMBER_POD_NAME"']}
    accountProvision:
      exec: {command: [sh, -c, '/scripts/report account "$KB_ACCOUNT_NAME" "$KB_ACCOUNT_STATEMENT" "$KB_ACCOUNT_PASSWORD"']}
    postProvision:
      preCondition: RuntimeReady
      exec: {command: [sh, -c, '/scripts/report provision "$COMPONENT"']}
    preTerminate:
      exec: {command: [sh, -c, '/scripts/report terminate "$COMPONENT"']}
  runtime:
    terminationGracePeriodSeconds: 5
    securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
    containers:
      - name: store
        image: local/busybox:1
        command: [/scripts/start]
        ports: [{name: http, containerPort: 8080}]
        readinessProbe: {tcpSocket: {port: http}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 10}
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        volumeMounts:
          - {name: data, mountPath: /data}
          - {name: config, mountPath: /etc/store}
          - {name: scripts, mountPath: /scripts}
