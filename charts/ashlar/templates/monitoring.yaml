{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ashlar-operator
  namespace: {{ toJson .Release.Namespace }}
  labels:
    ashlar.dev/part: operator
    {{- range $name, $value := .Values.podMonitor.labels }}
    {{ toJson $name }}: {{ toJson $value }}
    {{- end }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ashlar-operator}
  podMetricsEndpoints:
    # Its `namespace` is a Cluster's, and not its own.
    - {port: health, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ashlar-engines
  namespace: {{ toJson .Release.Namespace }}
  labels:
    ashlar.dev/part: operator
    {{- range $name, $value := .Values.podMonitor.labels }}
    {{ toJson $name }}: {{ toJson $value }}
    {{- end }}
spec:
  {{- with .Values.watchNamespaces }}
  namespaceSelector: {matchNames: {{ toJson . }} }
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: kubeblocks}
  podMetricsEndpoints:
    {{- range list "http-metrics" "prometheus" }}
    - port: {{ . }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance], targetLabel: cluster}
        - {sourceLabels: [__meta_kubernetes_pod_label_apps_kubeblocks_io_component_name], targetLabel: component}
    {{- end }}
{{- end }}
