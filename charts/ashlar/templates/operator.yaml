{{- $namespace := toJson .Release.Namespace -}}
{{- $vault := .Values.vault | default (dict) -}}
{{- $hasVaultFiles := and $vault.address (or $vault.caSecretName $vault.audience) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ashlar-operator
  namespace: {{ $namespace }}
  labels: {app.kubernetes.io/name: ashlar-operator, ashlar.dev/part: operator}
spec:
  replicas: {{ int .Values.replicas }}
  revisionHistoryLimit: 2
  selector:
    matchLabels: {app.kubernetes.io/name: ashlar-operator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ashlar-operator}
    spec:
      serviceAccountName: ashlar-operator
      enableServiceLinks: false
      # A second replica is of use only on another node. Unlike anti-affinity, this lets a single node run both.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/name: ashlar-operator}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ toJson . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ toJson .Values.image }}
          command: [/ashlar-operator]
          args:
            - --leader-elect
            - --health-address=0.0.0.0:8081
            - --log-format=json
            - {{ print "--namespace=" .Release.Namespace | toJson }}
            - {{ print "--agent-image=" .Values.image | toJson }}
            - {{ print "--cluster-domain=" .Values.clusterDomain | toJson }}
            {{- if not (and (has "clusters" .Values.controllers) (has "topology" .Values.controllers)) }}
            - {{ print "--controllers=" (join "," .Values.controllers) | toJson }}
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - {{ print "--watch-namespaces=" . | toJson }}
            {{- end }}
            {{- range .Values.adoptedNamespaces }}
            - {{ print "--adopted-namespaces=" . | toJson }}
            {{- end }}
            {{- range $source, $mirror := .Values.registryMirrors }}
            - {{ print "--registry-mirror=" $source "=" $mirror | toJson }}
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            - {{ print "--image-pull-secret=" . | toJson }}
            {{- end }}
            {{- if $vault.address }}
            - {{ print "--vault-address=" $vault.address | toJson }}
            {{- with $vault.role }}
            - {{ print "--vault-role=" . | toJson }}
            {{- end }}
            {{- with $vault.authPath }}
            - {{ print "--vault-auth-path=" . | toJson }}
            {{- end }}
            {{- with $vault.namespace }}
            - {{ print "--vault-namespace=" . | toJson }}
            {{- end }}
            {{- if $vault.caSecretName }}
            - --vault-ca-file=/vault/ca.crt
            {{- end }}
            {{- if $vault.audience }}
            - --vault-jwt-file=/vault/token
            {{- end }}
            {{- range $vault.allowedNamespaces }}
            - {{ print "--vault-allowed-namespaces=" . | toJson }}
            {{- end }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: health, containerPort: 8081}
          # Only the startup probe is frequent: it notices a start at once, and then costs nothing.
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          {{- with .Values.resources }}
          resources: {{ toJson . }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      {{- if $hasVaultFiles }}
          volumeMounts:
            - {name: vault, mountPath: /vault, readOnly: true}
      volumes:
        - name: vault
          projected:
            sources:
              {{- with $vault.caSecretName }}
              # A missing CA must not keep the operator from its other work.
              - secret: {name: {{ toJson . }}, optional: true, items: [{key: ca.crt, path: ca.crt}]}
              {{- end }}
              {{- with $vault.audience }}
              - serviceAccountToken: {audience: {{ toJson . }}, path: token}
              {{- end }}
      {{- end }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ashlar-operator
  namespace: {{ $namespace }}
  labels: {ashlar.dev/part: operator}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: ashlar-operator}
{{- end }}
