{{- if .Values.podMonitor.enabled }}
{{- $labels := merge (dict "ashlar.dev/part" "operator") (.Values.podMonitor.labels | default dict) | toJson }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ashlar-operator
  namespace: {{ toJson .Release.Namespace }}
  labels: {{ $labels }}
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
  labels: {{ $labels }}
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
